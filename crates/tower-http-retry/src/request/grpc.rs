//! How a gRPC request is known, and its deadline header.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, header::CONTENT_TYPE, request::Parts};

const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const MOST_DIGITS: usize = 8;
/// Each unit in nanoseconds, finest first.
const UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

#[inline]
pub(crate) fn is_grpc(head: &Parts) -> bool {
    const MEDIA_TYPE: &[u8] = b"application/grpc";
    // For the few headers of a request, a scan is cheaper than a lookup.
    let start = || {
        let (_, value) = head
            .headers
            .iter()
            .find(|(name, _)| *name == CONTENT_TYPE)?;
        value.as_bytes().get(..MEDIA_TYPE.len())
    };
    head.method == Method::POST
        && start().is_some_and(|start| start.eq_ignore_ascii_case(MEDIA_TYPE))
}

pub(crate) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(TIMEOUT)?.as_bytes().trim_ascii().split_last()?;
    if digits.len() > MOST_DIGITS || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count = str::from_utf8(digits).ok()?.parse().ok()?;
    let (_, nanos) = UNITS.iter().find(|(name, _)| name == unit)?;
    Duration::from_nanos(*nanos).checked_mul(count)
}

/// Rounds up, so that our own timer is the first to fire. tonic's reports CANCELLED.
pub(crate) fn set_timeout(headers: &mut HeaderMap, left: Duration) {
    let value = UNITS
        .iter()
        .map(|&(unit, nanos)| (left.as_nanos().div_ceil(nanos.into()), char::from(unit)))
        .find(|(count, _)| *count < 10_u128.pow(MOST_DIGITS as u32))
        .and_then(|(count, unit)| HeaderValue::try_from(format!("{count}{unit}")).ok());
    if let Some(value) = value {
        let _ = headers.try_insert(TIMEOUT, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &'static str) -> Option<Duration> {
        timeout(&HeaderMap::from_iter([(
            TIMEOUT,
            HeaderValue::from_static(text),
        )]))
    }

    #[test]
    fn reads_each_unit() {
        assert_eq!(read("2H"), Some(Duration::from_secs(7200)));
        assert_eq!(read("2M"), Some(Duration::from_secs(120)));
        assert_eq!(read(" 2S "), Some(Duration::from_secs(2)));
        assert_eq!(read("1500m"), Some(Duration::from_millis(1500)));
        assert_eq!(read("7u"), Some(Duration::from_micros(7)));
        assert_eq!(read("99999999n"), Some(Duration::from_nanos(99_999_999)));
        for bad in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "100000000n"] {
            assert_eq!(read(bad), None, "{bad:?}");
        }
    }

    #[test]
    fn writes_the_finest_unit_that_fits_and_rounds_up() {
        for (left, text) in [
            (Duration::from_nanos(99_999_999), "99999999n"),
            (Duration::from_nanos(100_000_001), "100001u"),
            (Duration::from_secs(100), "100000m"),
            (Duration::from_secs(900_000_000), "15000000M"),
        ] {
            let mut headers = HeaderMap::new();
            set_timeout(&mut headers, left);
            assert_eq!(headers[TIMEOUT], text);
        }
    }
}
