/* Keeps the code that the daemon seldom or never runs in one place. The kernel maps a program's pages
   in runs, so code that is never run becomes resident too if it lies between code that is.
   A pattern that no longer matches costs a little memory, and nothing else. */
SECTIONS {
  .text.cold_code : {
    /* The other commands, and the libraries that only they use. */
    *(.text.*7towline7install* .text.*towline..install* .text.*7towline6doctor*)
    *(.text.*boon* .text.*regex_* .text.*aho_corasick* .text.*gotmpl* .text.*idna* .text.*icu_*)
    *(.text.*clap_complete* .text.*tungstenite* .text.*miniz_oxide* .text.*serde_saphyr*ser..*)
    *(.text.*serde_json..value..de* .text.*serde_json..value..ser*)
    /* Unusual credentials and curves, error reports and backtraces. */
    *(.text.*jsonpath_rust* .text.*pest* .text.*primeorder* .text.*crypto_bigint*)
    *(.text.*annotate_snippets* .text.*gimli* .text.*addr2line* .text.*rustc_demangle*)
    /* By name, so that the few kinds that discovery reads lie together. */
    *(SORT_BY_NAME(.text.*k8s_openapi*))
  }
} INSERT BEFORE .text;
