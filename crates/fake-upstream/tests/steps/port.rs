use std::{io::ErrorKind, net::TcpListener, time::Duration};

use fake_upstream::{FakeUpstream, Script, Step};
use tokio::{net::TcpSocket, time::Instant};

use crate::client::{Protocol, Rig, Shape, shape};

on_both_protocols!(
    refusal_ends_by_itself,
    refusal_after_an_answer,
    refusal_from_a_closure,
    refusal_closes_idle_connections,
    drop_closes_connections,
);

async fn assert_refused(rig: &Rig) {
    let error = rig.get().await.unwrap_err();
    assert!(error.is_connect(), "{error:?}");
    assert_eq!(shape(&error), Shape::Io(ErrorKind::ConnectionRefused));
}

async fn refusal_ends_by_itself(protocol: Protocol) {
    let start = Instant::now();
    let refusal = Step::refuse_connections(Duration::from_millis(50));
    let rig = Rig::new(protocol, [refusal.clone(), refusal]);
    while let Err(error) = rig.get().await {
        assert!(error.is_connect());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    assert!(start.elapsed() >= Duration::from_millis(100));
}

async fn refusal_after_an_answer(protocol: Protocol) {
    let refusal = Step::refuse_connections(Duration::MAX);
    let rig = Rig::new(protocol, [Step::status(503), refusal, Step::status(201)]);
    assert_eq!(rig.get().await.unwrap().status(), 503);
    assert_refused(&rig).await;
    rig.upstream.accept_connections();
    assert_eq!(rig.get().await.unwrap().status(), 201);
}

async fn refusal_from_a_closure(protocol: Protocol) {
    let script = Script::from_fn(|_, _| Step::refuse_connections(Duration::MAX));
    let rig = Rig::new(protocol, script);
    assert!(!rig.get().await.unwrap_err().is_connect());
    rig.upstream.wait_until(|l| l.open_connections() == 0).await;
    assert_refused(&rig).await;
}

async fn refusal_closes_idle_connections(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::ok());
    for _ in 0..3 {
        rig.get().await.unwrap();
        rig.upstream.refuse_connections(Duration::MAX);
        rig.upstream.wait_until(|l| l.open_connections() == 0).await;
        assert_refused(&rig).await;
        rig.upstream.accept_connections();
    }
}

async fn drop_closes_connections(protocol: Protocol) {
    let rig = Rig::new(protocol, Step::stall());
    let call = tokio::spawn(rig.get());
    rig.upstream.wait_until(|l| l.arrivals().len() == 1).await;
    drop(rig.upstream);
    assert!(call.await.unwrap().is_err());
}

#[tokio::test]
async fn port_stays_reserved_while_refusing() {
    let upstream = FakeUpstream::start(Step::ok());
    upstream.refuse_connections(Duration::MAX);
    assert!(TcpListener::bind(upstream.addr()).is_err());

    let rival = TcpSocket::new_v4().unwrap();
    rival.set_reuseaddr(true).unwrap();
    #[cfg(target_os = "linux")]
    rival.set_reuseport(true).unwrap();
    assert!(rival.bind(upstream.addr()).is_err());
}
