//! Between hyper and the forwarder: hands over a request, and sends the body that comes back.

use std::{
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, ready},
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, header};
use http_body_util::{BodyExt, Either, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Incoming};
use tracing::Instrument;

use super::{buffers::ReceiveBuffer, client::Client, frontend::Frontend, pump::Pump, self_test};
use crate::{
    forward::request::{self, Content, Context},
    route::Scheme,
    upstream::Upload,
};

type Response = http::Response<Either<Full<Bytes>, UnsyncBoxBody<Bytes, io::Error>>>;

/// Answers the requests of one connection.
pub struct Responder {
    pub frontend: Arc<Frontend>,
    pub client: Arc<Client>,
    pub context: Context,
}

impl Responder {
    /// Fails if the client hangs up.
    pub async fn respond(&self, request: http::Request<Incoming>) -> io::Result<Response> {
        if self_test::is_self_test(&request) {
            let port = self.client.tcp.local_addr().map_or(0, |local| local.port());
            return Ok(
                self_test::answer(&self.frontend, port).map(|text| Either::Left(text.into()))
            );
        }
        self.frontend.count_request();
        let in_hand = self.client.begin_request();
        let (parts, body) = request.into_parts();
        let span = tracing::debug_span!(
            "request",
            route = self.context.route.port,
            method = %parts.method,
            path = parts.uri.path(),
        );
        let is_read = matches!(parts.method, Method::GET | Method::HEAD) && body.is_end_stream();
        let unread_body = (!body.is_end_stream()).then(|| Arc::new(AtomicBool::new(true)));
        let upload = (!is_read).then(|| upload(body, self.client.clone(), unread_body.clone()));

        let answer = request::answer(&self.context, parts, upload).instrument(span.clone());
        let Client { tcp, hang_up, .. } = &*self.client;
        let response = hang_up
            .before_head(tcp, pin!(answer))
            .await
            .ok_or(io::ErrorKind::ConnectionAborted)?;
        // Only then does a body go over the socket as it is.
        let is_bare = self.context.scheme == Scheme::Http
            && response.headers().contains_key(header::CONTENT_LENGTH);
        let mut response = response.map(|content| match content {
            Content::Whole(bytes) => Either::Left(bytes.into()),
            Content::Streaming(download) => {
                let frames = Pump::new(download, in_hand, is_bare, span).frames();
                Either::Right(StreamBody::new(frames).boxed_unsync())
            }
        });
        // What is left of a body stands in the way of the next request.
        let is_cut_short = unread_body.is_some_and(|unread| unread.load(Relaxed));
        if is_cut_short || *self.frontend.is_closing.borrow() {
            let close = HeaderValue::from_static("close");
            response.headers_mut().insert(header::CONNECTION, close);
        }
        Ok(response)
    }
}

/// `unread` is cleared once all of the body has been read.
fn upload(mut body: Incoming, client: Arc<Client>, unread: Option<Arc<AtomicBool>>) -> Upload {
    let length = body.size_hint().exact();
    let mut buffer = ReceiveBuffer::new(client);
    let frames = stream::poll_fn(move |cx| {
        let frame = ready!(Pin::new(&mut body).poll_frame(cx));
        if let Some(unread) = &unread
            && (frame.is_none() || body.is_end_stream())
        {
            unread.store(false, Relaxed);
        }
        Poll::Ready(frame)
    });
    Upload {
        length,
        pieces: frames
            .map_ok(|frame| frame.into_data().unwrap_or_default())
            .inspect_ok(move |piece| buffer.count_received(piece.len()))
            .map_err(|error| error.to_string())
            .boxed(),
    }
}
