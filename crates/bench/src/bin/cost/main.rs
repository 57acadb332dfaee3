//! What a healthy call costs, beside tower's own parts and other retry crates.
//!
//! `docs/performance.md` has the method. It needs valgrind.

mod calls;
mod contestants;
#[cfg(feature = "peers")]
mod peers;
#[path = "../../rig/mod.rs"]
mod rig;
mod tower_parts;
mod workload;

use std::env;

use tower::BoxError;

use crate::{contestants::CONTESTANTS, workload::Shape};

fn main() -> Result<(), BoxError> {
    let args: Vec<String> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["calls"] => calls::report(),
        ["run", name, shape, count] => {
            let contestant = CONTESTANTS.iter().find(|known| known.name == name);
            let shape = Shape::ALL.into_iter().find(|(known, _)| *known == shape);
            let (contestant, (_, shape)) = contestant.zip(shape).ok_or_else(usage)?;
            calls::run(contestant, shape, count.parse()?).map(drop)
        }
        _ => Err(usage().into()),
    }
}

fn usage() -> String {
    let names: Vec<_> = CONTESTANTS.iter().map(|known| known.name).collect();
    format!(
        "usage: cost [calls | run <{}> <get|post|template> <calls>]",
        names.join("|")
    )
}
