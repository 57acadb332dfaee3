use std::{io::ErrorKind, time::Duration};

use fake_upstream::Step;
use h2::Reason;
use http_body_util::BodyExt;

use crate::client::{Protocol, Rig, Shape, promptly, shape, stays_pending, text};

on_both_protocols!(
    each_fault_has_its_shape_and_effect,
    reset_mid_upload,
    stalls_last_until_the_client_leaves,
    cut_delivers_exactly_its_bytes,
    cut_past_the_end,
    stall_in_the_body,
    broken_upload_has_no_effect,
);

async fn each_fault_has_its_shape_and_effect(protocol: Protocol) {
    let closed = Shape::IncompleteMessage;
    let reset = Shape::Io(ErrorKind::ConnectionReset);
    let broken = Shape::Io(ErrorKind::BrokenPipe);
    let refused = Shape::RemoteReset(Reason::REFUSED_STREAM);
    let internal = Shape::RemoteReset(Reason::INTERNAL_ERROR);
    let cases = [
        (Step::reset(), reset, reset, 0),
        (Step::reset().only_stream(), reset, internal, 0),
        (Step::refuse_stream(), closed, refused, 0),
        (Step::go_away(), closed, Shape::RemoteGoAway, 0),
        (Step::ok().lose_response(), closed, broken, 1),
        (
            Step::ok().lose_response().only_stream(),
            closed,
            internal,
            1,
        ),
        (Step::ok().lose_response_in_go_away(), closed, broken, 1),
    ];
    for (step, http1, http2, effects) in cases {
        for warm_ups in [0, 1] {
            // The delay lets the client finish writing, so that its read meets the fault.
            let step = step.clone().delay(Duration::from_millis(50));
            let mut steps = vec![Step::ok(); warm_ups];
            steps.extend([step.clone(), Step::status(202)]);
            let rig = Rig::new(protocol, steps);
            for _ in 0..warm_ups {
                rig.get().await.unwrap();
            }

            let error = rig.send(rig.request("POST"), "").await.unwrap_err();
            assert!(!error.is_connect());
            assert_eq!(shape(&error), protocol.pick(http1, http2), "{step:?}");
            assert_eq!(rig.effects(), effects, "{step:?}");

            let survives = protocol == Protocol::Http2 && [refused, internal].contains(&http2);
            if !survives {
                rig.upstream.wait_until(|l| l.open_connections() == 0).await;
            }
            assert_eq!(rig.get().await.unwrap().status(), 202, "{step:?}");
            assert_eq!(rig.upstream.ledger().connections() == 1, survives);
        }
    }
}

async fn reset_mid_upload(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::reset_after(3));
    let (mut body, response) = rig.upload();
    body.send_data("aa".into()).await.unwrap();
    body.send_data("bb".into()).await.unwrap();
    let error = response.await.unwrap_err();
    assert_eq!(shape(&error), Shape::Io(ErrorKind::ConnectionReset));
    let ledger = rig.upstream.ledger();
    assert_eq!(ledger.arrivals()[0].body, b"aab");
    assert!(!ledger.arrivals()[0].complete);
    assert_eq!(rig.effects(), 0);
}

async fn stalls_last_until_the_client_leaves(protocol: Protocol) {
    let cases = [
        (Step::stall(), 0),
        (Step::ok().stall_response(), 1),
        (Step::ok().delay(Duration::MAX), 1),
    ];
    for (step, effects) in cases {
        let rig = Rig::new(protocol, [step, Step::ok()]);
        let mut call = tokio::spawn(rig.post());
        let read = rig.upstream.wait_until(|ledger| {
            ledger.arrivals().iter().any(|a| a.complete) && ledger.effects().len() == effects
        });
        read.await;
        assert!(stays_pending(&mut call).await);
        call.abort();
        let open = protocol.pick(0, 1);
        let left = rig.upstream.wait_until(|l| l.open_connections() == open);
        assert_eq!(left.await.effects().len(), effects);
        assert_eq!(rig.get().await.unwrap().status(), 200);
    }
}

async fn cut_delivers_exactly_its_bytes(protocol: Protocol) {
    // Larger than the socket's buffers and the flow-control window.
    let file: Vec<u8> = (0..=250).cycle().take(12 << 20).collect();
    let whole = Step::ok().body(file.clone());
    let cuts = [
        (whole.clone(), Shape::Io(ErrorKind::BrokenPipe)),
        (
            Step::ok().chunk(file.clone()),
            Shape::Io(ErrorKind::BrokenPipe),
        ),
        (
            whole.only_stream(),
            Shape::RemoteReset(Reason::INTERNAL_ERROR),
        ),
    ];
    for (step, http2) in cuts {
        for bytes in [0, 300, file.len() - 1] {
            let rig = Rig::new(protocol, step.clone().cut_after(bytes));
            let mut body = rig.get().await.unwrap().into_body();
            let mut received = Vec::new();
            let error = loop {
                match body.frame().await.expect("a cut body never ends well") {
                    Ok(frame) => received.extend_from_slice(frame.data_ref().unwrap()),
                    Err(error) => break error,
                }
            };
            assert_eq!(received.len(), bytes);
            assert!(received == file[..bytes]);
            let http1 = Shape::Io(ErrorKind::UnexpectedEof);
            assert_eq!(shape(&error), protocol.pick(http1, http2));
        }
    }
}

async fn cut_past_the_end(protocol: Protocol) {
    let steps = [Step::ok().body("abc"), Step::ok().chunk("abc")];
    let rig = Rig::new(protocol, steps.map(|step| step.cut_after(3)));
    assert_eq!(text(rig.get().await.unwrap()).await, "abc");
    assert!(rig.get().await.unwrap().collect().await.is_err());
}

async fn stall_in_the_body(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::status(503).body("busy").stall_after(2));
    let mut response = rig.get().await.unwrap();
    assert_eq!(response.headers()["content-length"], "4");
    let frame = response.frame().await.unwrap().unwrap();
    assert_eq!(frame.into_data().unwrap(), "bu");
    assert!(stays_pending(response.frame()).await);
}

async fn broken_upload_has_no_effect(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::ok());
    let (mut body, response) = rig.upload();
    body.send_data("aa".into()).await.unwrap();
    let call = tokio::spawn(response);
    let begun = rig
        .upstream
        .wait_until(|l| l.arrivals().iter().any(|a| a.body_len == 2));
    begun.await;
    body.abort(ErrorKind::Other.into());
    assert!(call.await.unwrap().is_err());
    assert!(stays_pending(rig.upstream.wait_until(|l| l.arrivals()[0].complete)).await);
    assert_eq!(rig.effects(), 0);
}

#[tokio::test]
async fn go_away_finishes_earlier_streams_and_ignores_later_ones() {
    let earlier = Step::ok().body("done");
    let go_away = Step::go_away().delay(Duration::from_millis(50));
    let rig = Rig::new(Protocol::Http2, [earlier, go_away, Step::ok()]);
    let (body, first) = rig.upload();
    let first = tokio::spawn(first);
    rig.upstream.wait_until(|l| l.arrivals().len() == 1).await;

    let (second, third) = promptly(async { tokio::join!(rig.post(), rig.post()) }).await;
    assert_eq!(shape(&second.unwrap_err()), Shape::RemoteGoAway);
    assert_eq!(shape(&third.unwrap_err()), Shape::RemoteGoAway);

    drop(body);
    assert_eq!(text(promptly(first).await.unwrap().unwrap()).await, "done");
    assert_eq!(rig.upstream.ledger().arrivals().len(), 2);
    assert_eq!(rig.effects(), 1);
}

/// hyper shows only the close, so it takes a bare h2 client to see that the GOAWAY came first.
#[tokio::test]
async fn go_away_after_processing_reaches_the_client() {
    let rig = Rig::new(Protocol::Http2, Step::ok().lose_response_in_go_away());
    let socket = tokio::net::TcpStream::connect(rig.upstream.addr()).await;
    let (mut client, connection) = h2::client::handshake(socket.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let request = rig.request("POST").body(()).unwrap();
    let (response, _) = client.send_request(request, true).unwrap();
    assert!(promptly(response).await.unwrap_err().is_io());
    let error = client.ready().await.unwrap_err();
    assert_eq!(shape(&error), Shape::RemoteGoAway);
}
