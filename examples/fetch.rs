//! GETs a URL through the layer. The attempts go to standard error and the body to standard output.
//!
//! `cargo run --example fetch --features tls -- https://example.com/`

use std::{env, error::Error, io::Write, iter, process::ExitCode};

use http::{Request, Uri};
use http_body_util::BodyExt;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{ClientConfig, RootCertStore};
use tower::{BoxError, Layer, ServiceBuilder};
use tower_http_retry::{ConnectTimerLayer, Report, RetryLayer};

#[tokio::main]
async fn main() -> ExitCode {
    let url = env::args()
        .nth(1)
        .and_then(|url| url.trim().parse::<Uri>().ok());
    let Some(url) = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https"))) else {
        eprintln!("usage: fetch URL, where URL starts with http:// or https://");
        return ExitCode::from(2);
    };
    fetch(url).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        for cause in iter::successors(error.source(), |&cause| Error::source(cause)) {
            eprintln!("  caused by: {cause}");
        }
        ExitCode::FAILURE
    })
}

async fn fetch(url: Uri) -> Result<ExitCode, BoxError> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds anywhere"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = if url.scheme_str() == Some("https") {
        HttpsConnectorBuilder::new().with_provider_and_native_roots(provider)?
    } else {
        // Plain HTTP should work on a machine that has no certificates.
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(RootCertStore::empty());
        HttpsConnectorBuilder::new().with_tls_config(config.with_no_client_auth())
    };
    let connector =
        ConnectTimerLayer::new().layer(tls.https_or_http().enable_all_versions().build());
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .service(Client::builder(TokioExecutor::new()).build(connector));

    let result = client.oneshot(Request::get(url).body(String::new())?).await;
    let response = result.inspect_err(|error| print_attempts(error.report()))?;
    let status = response.status();
    match response.extensions().get::<Report>() {
        Some(report) => {
            print_attempts(report);
            eprintln!("result: {report}");
        }
        None => eprintln!("attempt 1: {status}\nresult: {status} at the first try"),
    }

    let mut body = response.into_body();
    while let Some(frame) = body.frame().await {
        std::io::stdout().write_all(&frame?.into_data().unwrap_or_default())?;
    }
    Ok(if status.as_u16() < 400 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn print_attempts(report: &Report) {
    for attempt in report.history() {
        eprint!(
            "attempt {}: {} in {:.1?}",
            attempt.number, attempt.outcome, attempt.elapsed
        );
        if let Some(connect) = attempt.connect_time.filter(|time| !time.is_zero()) {
            eprint!(" (connect {connect:.1?})");
        }
        match attempt.wait {
            Some(wait) => eprintln!(", then waited {wait:.1?}"),
            None => eprintln!(),
        }
    }
}
