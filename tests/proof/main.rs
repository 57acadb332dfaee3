//! 10,000 payments from the retry layer, through HAProxy, to two server processes that share a
//! store. Meanwhile responses are lost, duplicates race, servers get SIGKILL mid-request and the
//! store crashes. Only the ledger of effects is believed.
//!
//! ```text
//! cargo test --features stores --test proof -- --ignored --test-threads=1 --nocapture
//! ```

use std::collections::HashMap;

use client::{Ending, PAYMENTS};
use site::Site;

mod client;
mod server;
#[path = "../../crates/tower-http-idempotency/tests/support/servers.rs"]
mod servers;
mod site;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    NoLayer,
    /// One process that is never killed, since this store promises no more.
    Memory,
    Redis,
    Postgres,
    Transactional,
}

#[test]
#[ignore = "needs haproxy"]
fn without_the_layer_payments_are_applied_twice() {
    // The servers are this binary, run again with only this test.
    server::serve_if_asked();

    let run = Run::of(Mode::NoLayer);
    // Some that the client sent only once, so that retries alone account for them.
    assert!(run.duplicates().any(|payment| !client::races(payment)));
}

#[test]
#[ignore = "needs haproxy"]
fn memory_applies_no_payment_twice() {
    Run::of(Mode::Memory).assert_at_most_once();
}

#[test]
#[ignore = "needs haproxy and redis-server"]
fn redis_applies_no_payment_twice() {
    Run::of(Mode::Redis).assert_at_most_once();
}

#[test]
#[ignore = "needs haproxy and postgresql"]
fn postgres_applies_no_payment_twice() {
    Run::of(Mode::Postgres).assert_at_most_once();
}

#[test]
#[ignore = "needs haproxy and postgresql"]
fn transactional_mode_applies_every_payment_exactly_once() {
    let run = Run::of(Mode::Transactional);
    run.assert_at_most_once();
    assert_eq!(run.receipts.len(), PAYMENTS);
    assert_eq!(
        run.count(|ending| !matches!(ending, Ending::Paid { .. })),
        0
    );
}

struct Run {
    /// What each call told the client, with its payment.
    endings: Vec<(usize, Ending)>,
    /// What really happened: a receipt for each time that a payment was applied.
    receipts: HashMap<usize, Vec<String>>,
}

impl Run {
    fn of(mode: Mode) -> Self {
        let mut site = Site::start(mode);
        let url = site.url();
        let client = std::thread::spawn(move || client::pay_all(&url));
        site.break_things();
        let endings = client.join().unwrap();

        let mut receipts = HashMap::<_, Vec<_>>::new();
        for line in site.ledger().lines() {
            let (payment, receipt) = line.split_once(' ').unwrap();
            let payment = payment.parse().unwrap();
            receipts.entry(payment).or_default().push(receipt.into());
        }
        let run = Self { endings, receipts };
        println!(
            "{mode:?}: {} payments applied, {} of them more than once; of {} calls, {} paid ({} by replay), {} unknown, {} not applied",
            run.receipts.len(),
            run.duplicates().count(),
            run.endings.len(),
            run.count(|ending| matches!(ending, Ending::Paid { .. })),
            run.count(|ending| matches!(ending, Ending::Paid { replayed: true, .. })),
            run.count(|ending| matches!(ending, Ending::Unknown)),
            run.count(|ending| matches!(ending, Ending::NotApplied)),
        );
        run
    }

    fn duplicates(&self) -> impl Iterator<Item = usize> {
        let repeated = self
            .receipts
            .iter()
            .filter(|(_, receipts)| receipts.len() > 1);
        repeated.map(|(payment, _)| *payment)
    }

    fn count(&self, is: impl Fn(&Ending) -> bool) -> usize {
        self.endings.iter().filter(|(_, ending)| is(ending)).count()
    }

    fn assert_at_most_once(&self) {
        assert_eq!(
            self.duplicates().collect::<Vec<_>>(),
            [0; 0],
            "applied twice"
        );
        let mut recovered = 0;
        for (payment, ending) in &self.endings {
            let applied = self.receipts.get(payment).map(|receipts| &receipts[0]);
            let raced = client::races(*payment);
            match ending {
                Ending::Paid { receipt, replayed } => {
                    assert_eq!(applied, Some(receipt), "payment {payment}");
                    recovered += usize::from(*replayed && !raced);
                }
                Ending::NotApplied => assert!(applied.is_none() || raced, "payment {payment}"),
                Ending::Unknown => {}
            }
        }
        // Refusing everything, or losing no response, would pass the checks above.
        assert!(self.receipts.len() > PAYMENTS * 9 / 10);
        assert!(recovered > PAYMENTS / 100);
    }
}
