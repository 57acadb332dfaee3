//! The forms in which servers give a wait.

use std::time::{Instant, SystemTime};

use prost::Message;
use tonic::{Code, Status};
use tower_http_retry::{Repeatable, RetryLayer};

use crate::mock::*;

#[tokio::test(start_paused = true)]
async fn a_wait_may_be_a_point_in_time() {
    for name in ["retry-after", "retry-after-ms", "x-amz-retry-after"] {
        for time in [
            "1799143230",
            "1799143230000",
            "2027-01-05T10:00:30Z",
            "Tue, 05 Jan 2027 10:00:30 GMT",
        ] {
            let limited = status(429).header("date", "Tue, 05 Jan 2027 10:00:00 GMT");
            let mock = Mock::new([limited.header(name, time), status(200)]);
            mock.send(&RetryLayer::new(), get()).await.unwrap();
            assert_eq!(mock.count(), 2, "{name}: {time}");
            let waited = mock.times()[1];
            assert!((secs(30)..=secs(37)).contains(&waited), "{name}: {time}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_can_still_be_added_to_a_clock() {
    for wait in ["1e99", "18446744073709551615s", "9999-12-31T23:59:59Z"] {
        let mock = Mock::new([hinted(429, wait)]);
        let answer = mock.send(&RetryLayer::new(), get()).await;
        let left = report(&answer).retry_after().unwrap();
        assert!(mock.count() == 1 && left > secs(365 * 86_400), "{wait}");
        assert!(Instant::now().checked_add(left).is_some(), "{wait}");
        assert!(SystemTime::now().checked_add(left).is_some(), "{wait}");
    }
}

/// The parts of `google.rpc.Status` that hold a `RetryInfo`.
#[derive(Message)]
struct Details {
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(message, optional, tag = "2")]
    value: Option<RetryInfo>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
}

#[tokio::test(start_paused = true)]
async fn grpc_retry_info_is_a_wait() {
    let details = vec![Any {
        type_url: "type.googleapis.com/google.rpc.RetryInfo".into(),
        value: Some(RetryInfo {
            retry_delay: Some(Delay { seconds: 2 }),
        }),
    }];
    let details = Details { details }.encode_to_vec();
    let sent = Status::with_details(Code::Unavailable, "busy", details.into()).into_http::<()>();
    let name = "grpc-status-details-bin";
    let unavailable = status(200)
        .header("grpc-status", "14")
        .header(name, sent.headers()[name].to_str().unwrap());

    let mock = Mock::new([unavailable, status(200)]);
    let call = request("POST")
        .header("content-type", "application/grpc")
        .extension(Repeatable::Yes);
    mock.send(&RetryLayer::new(), call.empty()).await.unwrap();
    assert!(matches!(mock.times()[..], [_, second] if second >= secs(2)));
}
