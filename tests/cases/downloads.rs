//! Downloads whose `ETag` cannot go into `If-Range`.

use fake_upstream::{FakeUpstream, Step};
use http::Request;
use http_body_util::BodyExt;
use tower::Layer;

use crate::{client, quick};

const MODIFIED: &str = "Mon, 05 Jan 2015 10:00:00 GMT";

#[tokio::test]
async fn a_tag_without_quotes_resumes_by_date_while_it_stays_the_same() {
    let file = |tag: &str| {
        let step = Step::ok()
            .header("etag", tag)
            .header("date", "Tue, 06 Jan 2015 10:00:00 GMT");
        step.header("last-modified", MODIFIED).body("0123456789")
    };
    for (first, second, resumes) in [
        ("v1", "v1", true),
        ("v1", "v2", false),
        ("W/\"v1\"", "W/\"v1\"", false),
    ] {
        let upstream = FakeUpstream::start([file(first).cut_after(5), file(second).serve_ranges()]);
        let request = Request::get(upstream.url("/file")).body(String::new());
        let response = quick().layer(client(false)).oneshot(request.unwrap()).await;
        let body = response.unwrap().collect().await;
        assert_eq!(body.is_ok(), resumes, "{first} {second}");
        if let Ok(body) = body {
            assert_eq!(body.to_bytes(), "0123456789");
            let ledger = upstream.ledger();
            assert_eq!(ledger.arrivals()[1].header("if-range"), Some(MODIFIED));
        }
    }
}
