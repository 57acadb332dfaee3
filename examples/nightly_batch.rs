//! A night's job that ends in one digest, and a second run that finishes it.
//!
//! For each item it reads a flaky catalogue, has an LLM summarise the entry, and writes a row to a
//! warehouse. `cargo run --example nightly_batch` needs no set-up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use fake_upstream::{Arrival, FakeUpstream, Script, Step};
use http::{Request, request::Builder};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower::{BoxError, Layer};
use tower_http_retry::{Backoff, Failure, IdempotencyKey, Report, Retry, RetryLayer};

const JOB: &str = "summaries";
/// The day that the job is about, whenever it runs.
const BUSINESS_DATE: &str = "2027-01-31";
const ITEMS: usize = 12;

/// What the job keeps between runs. A real one has it in a table.
#[derive(Default)]
struct Progress {
    /// A second run must send the same row under the same key, and an LLM does not repeat itself.
    summaries: BTreeMap<usize, String>,
    written: BTreeSet<usize>,
}

struct Job<'a> {
    client: Retry<Client<HttpConnector, String>>,
    world: &'a World,
    progress: &'a mut Progress,
}

/// Works through the items that are not yet written, and gives the report of each failed call.
async fn run(world: &World, progress: &mut Progress) -> Vec<Report> {
    let (failures, reports) = mpsc::channel();
    let layer = RetryLayer::batch()
        .origin_deduplicates(&world.warehouse.url("/"), Duration::from_hours(24))
        .buffer_response(1 << 20)
        .on_give_up(move |report| _ = failures.send(report.clone()))
        // Far less patient than the preset, so that this night passes in a moment.
        .max_attempts(3)
        .backoff(Backoff::fixed(Duration::from_millis(20)))
        .build();
    let client = layer.layer(Client::builder(TokioExecutor::new()).build_http());
    let mut job = Job {
        client,
        world,
        progress,
    };
    for item in 1..=ITEMS {
        if !job.progress.written.contains(&item) && job.process(item).await.is_some() {
            job.progress.written.insert(item);
        }
    }
    reports.try_iter().collect()
}

impl Job<'_> {
    async fn process(&mut self, item: usize) -> Option<()> {
        let world = self.world;
        let id = |step| format!("item-{item}-{step}");
        if !self.progress.summaries.contains_key(&item) {
            let read = Request::get(world.catalogue.url(&format!("/items/{item}")));
            let entry = self.send(id("read"), read, String::new()).await?;
            let summarise = Request::post(world.llm.url("/v1/responses"));
            let summary = self.send(id("summarise"), summarise, entry).await?;
            self.progress.summaries.insert(item, summary);
        }
        let key = IdempotencyKey::derive([JOB, BUSINESS_DATE, &item.to_string()]);
        let write = Request::post(world.warehouse.url(&format!("/items/{item}"))).extension(key);
        let row = self.progress.summaries[&item].clone();
        self.send(id("write"), write, row).await?;
        Some(())
    }

    /// The text of a successful response. A failure raises no alert here: `on_give_up` has it.
    async fn send(&self, id: String, head: Builder, body: String) -> Option<String> {
        let request = head.header("x-request-id", id).body(body);
        let request = request.expect("a valid request");
        let response = self.client.clone().oneshot(request).await.ok()?;
        let response = Some(response).filter(|response| response.status().is_success())?;
        let body = response.collect().await.ok()?.to_bytes();
        Some(String::from_utf8_lossy(&body).into_owned())
    }
}

/// Prints the run's one message, and gives the size of each group of failures.
fn digest(progress: &Progress, reports: &[Report]) -> Vec<(Failure, usize)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for report in reports {
        if let Some(failure) = report.failure() {
            groups.entry(failure).or_default().push(report);
        }
    }
    let (written, failed) = (progress.written.len(), reports.len());
    println!("  {JOB} for {BUSINESS_DATE}: {written} of {ITEMS} items done, {failed} failed");
    for (failure, reports) in &groups {
        print!(
            "  {}",
            match failure {
                Failure::Transient => "Transient: run the job again.",
                Failure::Permanent => "Permanent: fix these first.",
                Failure::OutOfQuota => "Out of quota: run the job again once it is renewed.",
                Failure::OutcomeUnknown =>
                    "Outcome unknown: run the job again while the keys last.",
            }
        );
        match reports
            .iter()
            .filter_map(|report| report.retry_after())
            .max()
        {
            Some(wait) => println!(" Come back in {:.1} h.", wait.as_secs_f64() / 3600.0),
            None => println!(),
        }
        for report in reports {
            let last = report.history().last();
            let outcome = last.map_or("not sent".to_owned(), |last| last.outcome.to_string());
            println!(
                "    {:<18} attempts: {}, {outcome}",
                report.request_id(),
                report.attempts()
            );
        }
    }
    groups
        .iter()
        .map(|(failure, group)| (*failure, group.len()))
        .collect()
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), BoxError> {
    let world = World::start();
    let mut progress = Progress::default();

    println!("First run, at night");
    let reports = run(&world, &mut progress).await;
    let expected = [
        (Failure::Transient, 1),
        (Failure::Permanent, 1),
        (Failure::OutOfQuota, 3),
        (Failure::OutcomeUnknown, 1),
    ];
    assert_eq!(digest(&progress, &reports), expected);

    println!("\nSecond run, with the quota renewed and the missing entry restored");
    world.is_morning.store(true, Ordering::Relaxed);
    let reports = run(&world, &mut progress).await;
    assert_eq!(digest(&progress, &reports), []);

    let ledger = world.warehouse.ledger();
    let (requests, rows) = (ledger.arrivals().len(), ledger.effects());
    let items = BTreeSet::from_iter(rows.iter().map(|row| row.path())).len();
    let rows = rows.len();
    println!("\nThe warehouse's ledger: {requests} requests wrote {rows} rows for {items} items.");
    assert_eq!((rows, items), (ITEMS, ITEMS));
    Ok(())
}

/// The three upstreams, with their faults.
struct World {
    catalogue: FakeUpstream,
    llm: FakeUpstream,
    warehouse: FakeUpstream,
    is_morning: Arc<AtomicBool>,
}

impl World {
    fn start() -> Self {
        let is_morning = Arc::new(AtomicBool::new(false));
        let script = |step: fn(&Arrival, bool) -> Step| {
            let is_morning = is_morning.clone();
            Script::from_fn(move |arrival, _| step(arrival, !is_morning.load(Ordering::Relaxed)))
        };
        let catalogue = script(|arrival, is_night| match arrival.path() {
            "/items/3" if is_night => Step::status(503),
            "/items/5" if is_night => Step::status(404),
            _ if arrival.number % 4 == 0 => Step::reset(),
            _ => Step::ok().body("a catalogue entry"),
        });
        let llm = script(|arrival, is_night| match arrival.number {
            8.. if is_night => Step::status(429)
                .header("retry-after", "21600")
                .body(r#"{"error":{"message":"Rate limit reached on requests per day (RPD)"}}"#),
            number => Step::ok().body(format!("summary {number}")),
        });
        let warehouse = script(|arrival, is_night| {
            if (is_night && arrival.path() == "/items/7") || arrival.number % 3 == 0 {
                Step::status(201).lose_response()
            } else {
                Step::status(201)
            }
        });
        Self {
            catalogue: FakeUpstream::start(catalogue),
            llm: FakeUpstream::start(llm),
            warehouse: FakeUpstream::start(warehouse.honour_keys("idempotency-key")),
            is_morning,
        }
    }
}
