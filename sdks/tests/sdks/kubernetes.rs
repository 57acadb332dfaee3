use std::{pin::pin, time::Duration};

use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Config,
    api::{PostParams, WatchEvent, WatchParams},
};
use tower_http_retry::{Error, Failure};

use crate::kubernetes_example::{SETTINGS, client};

fn start<const N: usize>(steps: [Step; N]) -> (FakeUpstream, Api<ConfigMap>) {
    let cluster = FakeUpstream::start(Script::new(steps));
    let client = client(Config::new(cluster.url("/").parse().unwrap())).unwrap();
    (cluster, Api::default_namespaced(client))
}

async fn create(maps: &Api<ConfigMap>) -> kube::Result<ConfigMap> {
    maps.create(&PostParams::default(), &ConfigMap::default())
        .await
}

#[tokio::test]
async fn a_read_gets_the_layers_attempts_and_none_of_the_sdks() {
    let (cluster, maps) = start([Step::status(503)]);
    let error = maps.get("settings").await.unwrap_err();
    assert!(matches!(error, kube::Error::Api(status) if status.code == 503));
    assert_eq!(cluster.ledger().arrivals().len(), 4);
}

#[tokio::test]
async fn a_create_is_not_repeated_after_a_server_error() {
    for status in [500, 503, 504] {
        let (cluster, maps) = start([Step::status(status)]);
        create(&maps).await.unwrap_err();
        assert_eq!(cluster.ledger().arrivals().len(), 1, "{status}");
    }
}

#[tokio::test]
async fn a_create_is_repeated_after_a_refused_connection() {
    let (cluster, maps) = start([Step::status(201).body(SETTINGS)]);
    cluster.refuse_connections(Duration::from_millis(20));
    create(&maps).await.unwrap();
    assert_eq!(cluster.ledger().arrivals().len(), 1);
}

#[tokio::test]
async fn a_create_is_repeated_after_a_429() {
    let (cluster, maps) = start([Step::status(429), Step::status(201).body(SETTINGS)]);
    create(&maps).await.unwrap();
    let ledger = cluster.ledger();
    let [first, second] = ledger.arrivals() else {
        panic!("{ledger:?}");
    };
    assert!(String::from_utf8_lossy(&first.body).contains("ConfigMap"));
    assert_eq!(first.body, second.body);
}

#[tokio::test]
async fn the_sdks_error_holds_the_report() {
    let (cluster, maps) = start([Step::status(201).lose_response()]);
    let error = create(&maps).await.unwrap_err();
    let report = Error::find(&error).unwrap().report();
    assert_eq!(report.failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(
        (report.attempts(), cluster.ledger().arrivals().len()),
        (1, 1)
    );
}

#[tokio::test]
async fn a_watch_is_retried_until_it_starts_and_may_then_be_quiet_for_an_hour() {
    let event = |kind| format!("{{\"type\":\"{kind}\",\"object\":{SETTINGS}}}\n");
    let watch = Step::ok()
        .header("content-type", "application/json")
        .chunk(event("ADDED"))
        .pause(Duration::from_secs(60 * 60))
        .chunk(event("DELETED"));
    let (cluster, maps) = start([Step::status(503), watch]);

    let mut events = pin!(maps.watch(&WatchParams::default(), "0").await.unwrap());
    assert!(matches!(
        events.next().await,
        Some(Ok(WatchEvent::Added(_)))
    ));
    // The socket is idle from here, so the clock can jump to the next timer.
    tokio::time::pause();
    assert!(matches!(
        events.next().await,
        Some(Ok(WatchEvent::Deleted(_)))
    ));
    assert_eq!(cluster.ledger().arrivals().len(), 2);
}
