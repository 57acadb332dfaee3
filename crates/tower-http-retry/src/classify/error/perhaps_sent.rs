use std::{error::Error, fmt};

use tower::BoxError;

use super::{Classified, Link, NotSent, UNKNOWN, chain, verdict_of};

/// An adapter's note on an error that may have come after the request ran: that of a later hop,
/// or of a later middleware.
pub(crate) struct PerhapsSent {
    pub(crate) source: BoxError,
    /// A redirect is known to have led to another origin.
    pub(crate) left_origin: bool,
}

impl fmt::Display for PerhapsSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request failed")
    }
}

impl fmt::Debug for PerhapsSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerhapsSent").finish_non_exhaustive()
    }
}

impl Error for PerhapsSent {
    fn source(&self) -> Option<Link<'_>> {
        Some(&*self.source)
    }
}

/// The verdict of a [`PerhapsSent`] with this source. Only a [`NotSent`] is proof there.
pub(super) fn verdict(source: Link<'_>) -> Classified {
    let decisive = |link: Link<'_>| Some((verdict_of(link)?, link.is::<NotSent>()));
    let links = chain(source).filter(|link| !link.is::<PerhapsSent>());
    let ((kind, mut verdict), is_proof) = links
        .filter_map(decisive)
        .next()
        .unwrap_or((UNKNOWN, false));
    verdict.processed |= !is_proof;
    (kind, verdict)
}

pub(crate) fn has_left_origin(error: Link<'_>) -> bool {
    chain(error).any(|link| {
        link.downcast_ref()
            .is_some_and(|note: &PerhapsSent| note.left_origin)
    })
}
