//! The peak memory of a client that moves 1 GiB, with the layer and without it.
//!
//! Each transfer runs in a process of its own, apart from the server, and reports its peak
//! resident set. That needs Linux. Exits non-zero if the layer adds 8 MiB or more.

use std::{env, process::ExitCode};

use bytes::Bytes;
use fake_upstream::{FakeUpstream, Script, Step};
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::process::Command;
use tower::{BoxError, Layer};
use tower_http_retry::{BodyFactory, RetryLayer};

const CHUNK: usize = 64 << 10;
const TOTAL: usize = 1 << 30;
const MOST_ADDED_MIB: f64 = 8.0;
const RUNS: usize = 3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, BoxError> {
    if let [transfer, protocol, stack, url] = &Vec::from_iter(env::args().skip(1))[..] {
        client(transfer, protocol == "HTTP/2", stack == "layer", url).await?;
        println!("{}", bench::status::kib("VmHWM")?);
        return Ok(ExitCode::SUCCESS);
    }

    println!("| Transfer | Protocol | Without, MiB | With, MiB | Added, MiB |");
    println!("|---|---|---|---|---|");
    let mut is_within = true;
    for transfer in ["recorded", "factory", "download"] {
        for protocol in ["HTTP/1", "HTTP/2"] {
            let without = measure(transfer, protocol, "bare").await?;
            let with = measure(transfer, protocol, "layer").await?;
            let added = with - without;
            println!("| {transfer} | {protocol} | {without:.1} | {with:.1} | {added:.1} |");
            is_within &= added < MOST_ADDED_MIB;
        }
    }
    Ok(ExitCode::from(u8::from(!is_within)))
}

/// The median of a few clients' peaks, in MiB.
async fn measure(transfer: &str, protocol: &str, stack: &str) -> Result<f64, BoxError> {
    let mut peaks = [0_u32; RUNS];
    for peak in &mut peaks {
        let upstream = FakeUpstream::start(script(transfer, stack == "layer").discard_bodies());
        let args = [transfer, protocol, stack, &upstream.url("/")];
        let output = Command::new(env::current_exe()?)
            .args(args)
            .output()
            .await?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let ledger = upstream.ledger();
        let uploaded = ledger.arrivals().last().map(|arrival| arrival.body_len);
        assert_eq!(
            uploaded,
            Some(if transfer == "download" { 0 } else { TOTAL })
        );
        *peak = str::from_utf8(&output.stdout)?.trim().parse()?;
    }
    peaks.sort_unstable();
    Ok(f64::from(peaks[RUNS / 2]) / 1024.0)
}

/// A transfer that the layer can save is cut halfway, so that its recovery is measured too.
fn script(transfer: &str, has_layer: bool) -> Script {
    match transfer {
        "download" => {
            let chunks = std::iter::repeat_n(Bytes::from(vec![1; CHUNK]), TOTAL / CHUNK);
            let file = chunks
                .fold(Step::ok(), Step::body)
                .header("etag", "\"1\"")
                .serve_ranges();
            let cut = has_layer.then(|| file.clone().cut_after(TOTAL / 2));
            Script::new(cut.into_iter().chain([file]))
        }
        "factory" if has_layer => Script::new([Step::reset_after(TOTAL / 2), Step::ok()]),
        _ => Step::ok().into(),
    }
}

async fn client(transfer: &str, http2: bool, has_layer: bool, url: &str) -> Result<(), BoxError> {
    let (request, expected) = match transfer {
        "download" => (Request::get(url).body(UnsyncBoxBody::default())?, TOTAL),
        "factory" => (
            Request::put(url)
                .extension(BodyFactory::new(upload))
                .body(upload())?,
            0,
        ),
        _ => (Request::put(url).body(upload())?, 0),
    };
    let bare = Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build_http();
    let received = if has_layer {
        count(RetryLayer::new().layer(bare).oneshot(request).await?).await?
    } else {
        count(bare.request(request).await?).await?
    };
    assert_eq!(received, expected);
    Ok(())
}

/// Each chunk is newly allocated and written, as a file's are, so that keeping one would show.
fn upload() -> UnsyncBoxBody<Bytes, BoxError> {
    let chunks = stream::iter(0..TOTAL / CHUNK).map(|_| Ok(Frame::data(vec![1; CHUNK].into())));
    StreamBody::new(chunks).boxed_unsync()
}

async fn count<B: Body<Data = Bytes> + Unpin>(
    mut response: Response<B>,
) -> Result<usize, B::Error> {
    let mut len = 0;
    while let Some(frame) = response.frame().await {
        len += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(len)
}
