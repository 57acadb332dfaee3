//! Which failures to connect may pass.

use std::io;

use super::{Class, Classified, ErrorKind, Link, Verdict, chain, io_kind, tower_error};

/// How connectors word the failures that no retry can cure, for which they have no public type.
const PERMANENT: &[&str] = &[
    // A bad URL.
    "invalid url",
    "unsupported scheme",
    "missing scheme",
    "invalid dns name",
    "missing destination",
    "destination has no host",
    // A proxy's tunnel. "Unsuccessful" is not here, since it stands for 502 as well as for 403.
    "proxy authorization required",
    "proxy authentication required",
    "proxy response headers too long",
    // SOCKS.
    "socks error: credentials not accepted",
    "socks error: server does not support",
    "socks error: server implements authentication incorrectly",
    "socks error: server ident service did not recognise",
    "socks error: connection not allowed",
    "socks error: command not supported",
    "socks error: address type not supported",
    "socks error: ipv6 is not supported",
    "socks error: host address is more than",
    "socks error: failed parsing",
    "socks error: failed serialize",
    // tonic's TLS.
    "https without tls",
    "http/2 was not negotiated",
    // OpenSSL, for what rustls reports as `InvalidData`.
    "wrong version number",
    "unsupported protocol",
    "alert protocol version",
    "alert handshake failure",
    "alert unknown ca",
    "no application protocol",
];

/// The verdict of an error that is known to be a failure to connect.
pub(super) fn verdict(error: Link<'_>) -> Classified {
    let class = if is_permanent(error) {
        Class::Permanent
    } else {
        Class::Transient
    };
    (ErrorKind::Connect, Verdict::unprocessed(class))
}

/// Whether a cause of this failure to connect would be the same on the next attempt.
pub(super) fn is_permanent(error: Link<'_>) -> bool {
    chain(error).any(|link| {
        let text = link.to_string().to_ascii_lowercase();
        // rustls reports a failed handshake as `InvalidData`. Other TLS libraries leave only text,
        // in which a whole word cannot be part of a host name.
        matches!(
            io_kind(link),
            Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput)
        ) || text
            .split([' ', ':', ','])
            .any(|word| word.trim_end_matches('.') == "certificate")
            || PERMANENT.iter().any(|phrase| text.contains(phrase))
            || tower_error(link).is_some()
    })
}
