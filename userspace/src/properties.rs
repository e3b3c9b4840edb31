//! Seeded property tests of the pure decisions.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use crate::{
    forward::protocol::rewrite::Rewriter, fuzzing, trust::pem, upstream::net::egress::NoProxy,
};

/// The path and query of a URL, as a regular expression.
const REST: &str = "/[a-zA-Z0-9%/._~+=&?,;:@|-]{0,40}";

/// A real certificate in DER, since random text never is one.
static CERTIFICATE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let issued = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
    issued.cert.der().to_vec()
});

/// Text made of the pieces that the parsers look for.
fn syntax() -> impl Strategy<Value = String> {
    let pieces = "https://|//|reg|:|443|/|..|?|#|@|[|]|::1|<|>|\"|\\|=|,| |realm|realm=\"https://|bytes |-|*|.|0|9|é|\r\n|\n|;|\
                  HTTP/1.1 200 OK\r\n|content-length: |-----BEGIN CERTIFICATE-----|-----END|routes|{|}";
    vec(select(pieces.split('|').collect::<Vec<_>>()), 0..14).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(31999), failure_persistence: None, ..ProptestConfig::with_cases(512) })]

    #[test]
    fn every_parser_keeps_its_promises(text in syntax(), tail in vec(any::<u8>(), 0..3)) {
        use fuzzing::{certificates, chunked, config, content_range, no_proxy, response_head, rewriters, url};
        for check in [certificates, chunked, config, content_range, no_proxy, response_head, rewriters, url] {
            check(&[text.as_bytes(), &tail].concat());
        }
    }

    #[test]
    fn an_edited_certificate_is_either_refused_or_usable(
        is_pem: bool,
        at: prop::sample::Index,
        removed in 0..2_usize,
        inserted in vec(any::<u8>(), 0..2),
    ) {
        let mut file = if is_pem { pem::encode(&CERTIFICATE).into_bytes() } else { CERTIFICATE.clone() };
        prop_assert!(pem::certificates(&file).is_ok());
        let at = at.index(file.len());
        file.splice(at..at + removed, inserted);
        fuzzing::certificates(&file);
    }

    #[test]
    fn rewriting_replaces_the_origin_and_no_other_byte(rest in REST, other in "[a-z<>=, ]{0,12}") {
        let (registry, dialled) = (fuzzing::registry(), "http://[::1]:7".parse().unwrap());
        let rewriter = Rewriter { names: fuzzing::names(&registry), dialled: &dialled, relays_token_services: true, requires_tls: false, request_path: "/v2/" };
        let forms = |origin: &str| [
            format!("{origin}{rest}"),
            format!("<{origin}{rest}>; title=\"{other}\""),
            format!("Bearer scope=\"{other}\",realm=\"{origin}{rest}\""),
        ];
        let [url, link, challenge] = forms("https://reg");
        let rewritten = [rewriter.url(&url).unwrap(), rewriter.link(&link), rewriter.challenge(&challenge, &mut Vec::new()).unwrap()];
        prop_assert_eq!(rewritten, forms("http://[::1]:7"));
    }

    #[test]
    fn a_storage_url_keeps_every_byte(rest in REST) {
        let target = fuzzing::follow(format!("https://s3{rest}").as_bytes()).unwrap();
        prop_assert_eq!(target.path, rest);
    }

    #[test]
    fn chunks_decode_however_they_are_split(chunks in vec(vec(any::<u8>(), 1..40), 0..5), step in 1..60_usize) {
        let framed = chunks.iter().map(Vec::as_slice).chain([&[][..]]).map(|chunk| [format!("{:X}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        prop_assert_eq!(fuzzing::dechunk(&framed.flatten().collect::<Vec<_>>(), step), Some((chunks.concat(), true)));
    }

    #[test]
    fn no_proxy_matches_whole_labels(entry in vec("[ab]{1,2}", 1..3), host in vec("[ab]{1,2}", 1..4), dot in select(&["", ".", "*."][..])) {
        let expected = host.ends_with(&entry) && (dot.is_empty() || host != entry);
        prop_assert_eq!(NoProxy::parse(&format!("x, {dot}{}", entry.join("."))).matches(&host.join("."), 443), expected);
    }

    #[test]
    fn no_proxy_matches_networks_by_prefix(network: u32, flipped in 0..32_u32, prefix in 1..=32_u32) {
        let (network, ip) = (network | 1 << 31, std::net::Ipv4Addr::from_bits);
        let host = ip(network ^ 1 << (31 - flipped));
        let matches = NoProxy::parse(&format!("{}/{prefix}", ip(network))).matches(&host.to_string(), 443);
        prop_assert_eq!(matches, flipped >= prefix || host.is_loopback());
    }

    #[test]
    fn certificates_are_found_in_any_layout(
        count in 1..3_usize,
        width in 1..200_usize,
        end in select(&["\n", "\r\n", "\r", " ", "", " \t\n    "][..]),
        prose in "[a-zA-Z0-9 =:,\n]{0,30}",
    ) {
        let text = BASE64_STANDARD.encode(&*CERTIFICATE);
        let lines: Vec<_> = text.as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
        let block = format!("{prose}-----BEGIN CERTIFICATE-----{end}{}{end}-----END CERTIFICATE-----", lines.join(end));
        prop_assert_eq!(pem::certificates(block.repeat(count).as_bytes()), Ok(vec![CERTIFICATE.clone().into(); count]));
    }
}
