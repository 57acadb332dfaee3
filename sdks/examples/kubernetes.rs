//! kube with the layer in place of its own retries, against a fake on a loopback port.

use fake_upstream::{FakeUpstream, Script, Step};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, Config, client::ClientBuilder};
use tower::BoxError;
use tower_http_retry::RetryLayer;

pub(crate) const SETTINGS: &str =
    r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"settings"}}"#;

/// A real program gets `config` from `Config::infer`.
pub(crate) fn client(mut config: Config) -> Result<Client, BoxError> {
    config.default_retry = false;
    let layer = RetryLayer::new().buffered();
    let client = ClientBuilder::try_from(config)?.with_layer(&layer).build();
    Ok(client)
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result<(), BoxError> {
    let steps = [Step::reset(), Step::status(503), Step::ok().body(SETTINGS)];
    let cluster = FakeUpstream::start(Script::new(steps));

    let client = client(Config::new(cluster.url("/").parse()?))?;
    let maps: Api<ConfigMap> = Api::default_namespaced(client);
    let name = maps.get("settings").await?.metadata.name;

    let attempts = cluster.ledger().arrivals().len();
    println!("{name:?} after {attempts} attempts");
    assert_eq!((name.as_deref(), attempts), (Some("settings"), 3));
    Ok(())
}
