//! reqwest follows redirects itself, so its error may be that of a later request than the caller's.

use std::{error::Error, fmt};

use super::{Link, TIMED_OUT, UNKNOWN, UNSENDABLE, Verdict, chain, tower_error, transport_error};

/// A reqwest error of a request that followed no redirect, so that it can prove "unsent".
pub(crate) struct FirstHop(pub(crate) reqwest::Error);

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

/// The verdict of `link`, if it is reqwest's.
pub(super) fn verdict_of(link: Link<'_>) -> Option<Verdict> {
    if let Some(FirstHop(error)) = link.downcast_ref() {
        return Some(last_hop(error));
    }
    let error: &reqwest::Error = link.downcast_ref()?;
    let (cause, mut finding) = last_hop(error);
    // A redirect to a scheme other than HTTP gives a builder error too, which names that URL.
    let never_sent = error.is_builder() && error.url().is_none();
    finding.processed |= !never_sent;
    Some((cause, finding))
}

/// What the error shows about the last request that reqwest made.
fn last_hop(error: &reqwest::Error) -> Verdict {
    if error.is_builder() {
        return UNSENDABLE;
    }
    if error.is_redirect() {
        return UNKNOWN;
    }
    let verdict = chain(error).find_map(|link| tower_error(link).or_else(|| transport_error(link)));
    // reqwest's own timer has no public type.
    verdict.unwrap_or(if error.is_timeout() {
        TIMED_OUT
    } else {
        UNKNOWN
    })
}
