use http::StatusCode;

use crate::classify::{ErrorKind, Outcome};

#[test]
fn an_outcome_has_the_status_of_its_response_head() {
    let busy = StatusCode::SERVICE_UNAVAILABLE;
    for (outcome, status) in [
        (Outcome::Status(busy), Some(busy)),
        (Outcome::Grpc(14), Some(StatusCode::OK)),
        (Outcome::ErrorEvent(busy), Some(StatusCode::OK)),
        (Outcome::Error(ErrorKind::Connect), None),
        (Outcome::Abandoned, None),
    ] {
        assert_eq!(outcome.status(), status, "{outcome}");
    }
}

#[test]
fn the_labels_of_errors_are_stable() {
    for (kind, label) in [
        (ErrorKind::Connect, "connect"),
        (ErrorKind::Transport, "transport"),
        (ErrorKind::AttemptTimeout, "timeout"),
        (ErrorKind::Deadline, "deadline"),
        (ErrorKind::MaxElapsed, "max_elapsed"),
        (ErrorKind::RequestBody, "request_body"),
        (ErrorKind::Rejected, "rejected"),
        (ErrorKind::Other, "_OTHER"),
    ] {
        assert_eq!(kind.as_str(), label);
    }
}
