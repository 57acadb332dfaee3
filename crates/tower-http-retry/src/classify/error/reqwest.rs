//! reqwest follows redirects itself, so its error may be that of a later request than the caller's.

use super::{Classified, Link, UNKNOWN, UNSENDABLE, chain, debug, tower_error, transport_error};

/// How the `Debug` text of reqwest's error starts. Its kind follows, and then any URL.
const PREFIX: &str = "reqwest::Error { kind: ";

/// A reqwest error of a request that followed no redirect, so that it can prove "unsent".
#[cfg(feature = "reqwest")]
pub(crate) struct FirstHop(pub(crate) reqwest::Error);

#[cfg(feature = "reqwest")]
mod first_hop {
    use std::{error::Error, fmt};

    use super::{FirstHop, Link};

    impl fmt::Display for FirstHop {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            // reqwest's own text holds the URL, query and all.
            f.write_str("the request failed")
        }
    }

    impl fmt::Debug for FirstHop {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_struct("FirstHop").finish_non_exhaustive()
        }
    }

    impl Error for FirstHop {
        fn source(&self) -> Option<Link<'_>> {
            Some(&self.0)
        }
    }
}

/// The verdict of `link`, if it is reqwest's.
pub(super) fn verdict_of(link: Link<'_>) -> Option<Classified> {
    #[cfg(feature = "reqwest")]
    if let Some(FirstHop(error)) = link.downcast_ref() {
        return verdict(error, true);
    }
    verdict(link, false)
}

fn verdict(error: Link<'_>, is_first_hop: bool) -> Option<Classified> {
    let text = debug(error);
    let kind = text.strip_prefix(PREFIX)?;
    if let Some(rest) = kind.strip_prefix("Builder") {
        // A redirect can give a builder error too, which has a URL or is about a scheme. If the
        // `Location` cannot be parsed, that comes before our adapter has seen the redirect.
        let cause = error.source().map(debug).unwrap_or_default();
        let is_refused_url = cause == "BadScheme" || cause.contains("not a valid Uri");
        let never_sent = match is_refused_url {
            true => is_first_hop,
            false => !rest.starts_with(", url: "),
        };
        return Some(if never_sent { UNSENDABLE } else { UNKNOWN });
    }
    if kind.starts_with("Redirect") {
        return Some(UNKNOWN);
    }
    let (cause, mut verdict) = chain(error)
        .find_map(|link| tower_error(link).or_else(|| transport_error(link)))
        .unwrap_or(UNKNOWN);
    verdict.processed |= !is_first_hop;
    Some((cause, verdict))
}
