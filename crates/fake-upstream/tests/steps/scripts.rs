use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::future::join_all;

use crate::client::{Protocol, Rig, text};

on_both_protocols!(
    last_step_repeats,
    closure_sees_arrival_and_ledger,
    effect_rule,
    keys_honoured_or_ignored,
    concurrent_repeats_have_one_effect,
    discarded_bodies_are_counted,
);

async fn last_step_repeats(protocol: Protocol) {
    let rig = Rig::new(protocol, [Step::status(503), Step::status(404)]);
    for status in [503, 404, 404] {
        assert_eq!(rig.get().await.unwrap().status(), status);
    }
    let rig = Rig::new(protocol, []);
    assert_eq!(rig.get().await.unwrap().status(), 200);
}

async fn closure_sees_arrival_and_ledger(protocol: Protocol) {
    let script = Script::from_fn(|arrival, ledger| {
        let (number, effects) = (arrival.number, ledger.effects().len());
        Step::ok().body(format!("{number} {} {effects}", arrival.path()))
    });
    let rig = Rig::new(protocol, script);
    assert_eq!(text(rig.post().await.unwrap()).await, "1 /things 0");
    assert_eq!(text(rig.get().await.unwrap()).await, "2 /things 1");
}

async fn effect_rule(protocol: Protocol) {
    let cases = [
        ("POST", Step::status(201), 1),
        ("DELETE", Step::status(204), 1),
        ("GET", Step::ok(), 0),
        ("POST", Step::status(500), 0),
        ("POST", Step::status(500).effect(true), 1),
        ("GET", Step::ok().effect(true), 1),
        ("POST", Step::ok().effect(false), 0),
    ];
    for (method, step, effects) in cases {
        let rig = Rig::new(protocol, step.clone());
        rig.send(rig.request(method), "").await.unwrap();
        assert_eq!(rig.effects(), effects, "{method} {step:?}");
    }
}

async fn keys_honoured_or_ignored(protocol: Protocol) {
    let steps = [
        Step::status(201).body("first").stall_after(0),
        Step::status(502),
        Step::ok().body("second"),
    ];
    let honouring = Script::new(steps.clone()).honour_keys("X-Key");
    for (script, repeat, effects) in [(honouring, "first", 2), (steps.into(), "second", 3)] {
        let rig = Rig::new(protocol, script);
        let post = |key| rig.send(rig.request("POST").header("x-key", key), "");
        assert_eq!(post("a").await.unwrap().status(), 201);
        assert_eq!(post("a").await.unwrap().status(), 502);
        assert_eq!(text(post("a").await.unwrap()).await, repeat);
        assert_eq!(text(post("b").await.unwrap()).await, "second");
        assert_eq!(rig.effects(), effects);
        assert_eq!(
            rig.upstream.ledger().arrivals()[2].replayed,
            repeat == "first"
        );
    }
}

async fn concurrent_repeats_have_one_effect(protocol: Protocol) {
    let rig = Rig::new(protocol, Script::from(Step::ok()).honour_keys("x-key"));
    let post = |_| rig.send(rig.request("POST").header("x-key", "a"), "order");
    assert!(join_all((0..50).map(post)).await.iter().all(Result::is_ok));
    assert_eq!(rig.upstream.ledger().arrivals().len(), 50);
    assert_eq!(rig.effects(), 1);
}

async fn discarded_bodies_are_counted(protocol: Protocol) {
    let rig = Rig::new(protocol, Script::from(Step::ok()).discard_bodies());
    let response = rig.send(rig.request("PUT"), vec![7; 8 << 20]);
    response.await.unwrap();
    let ledger = rig.upstream.ledger();
    assert_eq!(ledger.arrivals()[0].body_len, 8 << 20);
    assert!(ledger.arrivals()[0].body.is_empty());
}

#[tokio::test]
async fn debug_shows_no_secrets() {
    let step = Step::ok().header("x-token", "s3cr3t").body("s3cr3t");
    let script = Script::from(step.trailer("x-sum", "s3cr3t"));
    let mut shown = format!("{script:?}");
    let rig = Rig::new(Protocol::Http2, script);
    let request = rig.request("POST").header("authorization", "s3cr3t");
    rig.send(request, "s3cr3t").await.unwrap();
    shown += &format!("{:?} {:?}", rig.upstream, rig.upstream.ledger());
    assert!(shown.contains("authorization") && shown.contains("x-token"));
    assert!(
        !shown.contains("s3cr3t") && !shown.contains("115, 51"),
        "{shown}"
    );
}

#[test]
#[should_panic = "no answer to shape"]
fn a_fault_has_no_body() {
    _ = Step::reset().body("x");
}

#[test]
#[should_panic = "invalid header value"]
fn header_values_are_checked() {
    _ = Step::ok().header("x-a", "1\r\nx-b: 2");
}

#[test]
fn public_types_cross_threads() {
    fn send_and_sync<T: Send + Sync>() {}
    send_and_sync::<(FakeUpstream, Step, fake_upstream::Ledger)>();
}
