//! `grpc-timeout` and the deadline header, as a gateway reads them and writes them again.

#![no_main]

use std::{convert::Infallible, sync::mpsc, time::Duration};

use fuzz::{Input, plain_numbers, whole_number};
use http::{HeaderMap, HeaderName, Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_http_retry::{Deadline, Repeatable, RetryLayer};

const GRPC_TIMEOUT: &str = "grpc-timeout";
const TIME_LEFT: &str = "x-time-left";
/// tokio's timers, and the deadline header, count in these.
const TICK: Duration = Duration::from_millis(1);
/// The layer takes a deadline further off as none.
const HORIZON: Duration = Duration::from_hours(30 * 365 * 24);

libfuzzer_sys::fuzz_target!(|data: &[u8]| fuzz::run(case(Input(data))));

async fn case(mut input: Input<'_>) {
    let latency = TICK * input.pick(&[0, 1, 7, 150, 4_000, 3_600_000]);
    let given = input.headers(&[GRPC_TIMEOUT, TIME_LEFT]);
    let limit = grpc_timeout(&given)
        .into_iter()
        .chain(time_left(&given))
        .min();

    let mut request = Request::post("http://upstream.test/Service/Method")
        .header("content-type", "application/grpc")
        .extension(Repeatable::Yes)
        .body(())
        .unwrap();
    request.headers_mut().extend(given.clone());
    let start = Instant::now();
    if let Some(deadline) = Deadline::from_header(&given, TIME_LEFT) {
        request.extensions_mut().insert(deadline);
    }

    let (log, logged) = mpsc::channel();
    let upstream = service_fn(move |request: Request<()>| {
        log.send((start.elapsed(), request.headers().clone()))
            .unwrap();
        async move {
            sleep(latency).await;
            let unavailable = Response::builder().header("grpc-status", 14);
            Ok::<_, Infallible>(unavailable.body(String::new()).unwrap())
        }
    });
    let layer = RetryLayer::builder().deadline_header(HeaderName::from_static(TIME_LEFT));
    let _ = layer.build().layer(upstream).oneshot(request).await;

    let Some(limit) = limit.filter(|limit| *limit <= HORIZON) else {
        return;
    };
    assert!(
        start.elapsed().saturating_sub(TICK) <= limit,
        "outlived {given:?}"
    );
    for (at, sent) in logged.try_iter() {
        assert!(at < limit, "sent after the deadline: {given:?}");
        let left = limit - at;
        let case = || format!("{given:?} became {sent:?} with {left:?} left");

        let millis = time_left(&sent).unwrap_or_else(|| panic!("no header: {}", case()));
        assert!(TICK <= millis && millis <= left.max(TICK), "{}", case());
        let timeout = grpc_timeout(&sent).unwrap_or_else(|| panic!("unreadable: {}", case()));
        // Eight digits, rounded up to the next unit, are off by at most one part in 100,000.
        assert!(timeout <= left + left / 100_000, "longer: {}", case());
        assert!(timeout + TICK >= millis, "shorter: {}", case());
    }
}

fn time_left(headers: &HeaderMap) -> Option<Duration> {
    let millis = plain_numbers(headers, TIME_LEFT).into_iter().min()?;
    Some(Duration::from_millis(millis))
}

/// By the grammar of gRPC over HTTP/2, and no more.
fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let count = whole_number(digits).filter(|_| digits.len() <= 8)?;
    Some(match unit {
        b'H' => Duration::from_hours(count),
        b'M' => Duration::from_mins(count),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}
