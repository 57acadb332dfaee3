//! Measures batches against nginx's `limit_req`, and prints a Markdown table.

use bench::nginx::{CALLS, Limit, batch};

#[tokio::main]
async fn main() -> Result<(), tower::BoxError> {
    println!("| `limit_req` | `Retry-After` | Succeeded | 429s a call | Time ÷ ideal |");
    println!("|---|---|---|---|---|");
    for (rate, burst) in [(50, 50), (100, 20), (50, 0)] {
        for hint in [true, false] {
            let outcome = batch(Limit { rate, burst, hint }).await?;
            println!(
                "| {rate} a second, burst {burst} | {} | {} of {CALLS} | {:.3} | {:.2} |",
                if hint { "1" } else { "none" },
                outcome.succeeded,
                outcome.refusals as f64 / CALLS as f64,
                outcome.slowdown,
            );
        }
    }
    Ok(())
}
