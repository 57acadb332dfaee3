//! What the caller of a failed call should do next.

use super::Grounds;
use crate::{
    Failure, Outcome, StopReason,
    classify::{Class, Finding},
};

/// `last` is the last attempt, with what it showed, and `may_have_applied` is about all of them.
pub(crate) fn failure(
    reason: StopReason,
    (last, finding): (Option<Outcome>, Finding),
    may_have_applied: bool,
    grounds: Grounds,
) -> Option<Failure> {
    // A 4xx counts as processed when it is the stored answer to an earlier attempt, which settles
    // what became of that. The exceptions may have been sent in the middle of the work.
    let is_settled = grounds == Grounds::Deduplicated
        && finding.processed
        && finding.class != Class::KeyReused
        && matches!(last, Some(Outcome::Status(status))
            if status.is_client_error() && !matches!(status.as_u16(), 408 | 409 | 429));
    let is_unknown = may_have_applied && grounds != Grounds::Idempotent && !is_settled;
    Some(match reason {
        _ if reason.is_success() => return None,
        _ if is_unknown => Failure::OutcomeUnknown,
        StopReason::OutOfQuota => Failure::OutOfQuota,
        StopReason::NotSendable => Failure::Permanent,
        _ if finding.class == Class::Permanent => Failure::Permanent,
        _ => Failure::Transient,
    })
}
