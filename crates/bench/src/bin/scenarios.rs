//! Runs the scenarios in virtual time and prints Markdown tables.

use std::{error::Error, fs, path::Path, process::ExitCode};

use bench::sim::{
    Client, Scenario, plot,
    scenarios::{self, FURTHER, Knob, MAIN, Scale},
};

const USAGE: &str =
    "usage: scenarios [DIR]         all clients in all scenarios; plots go to DIR (docs/plots)
       scenarios sweep [NAME]  the layer, with each figure from a third to three times";

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["sweep"] => sweep(""),
        ["sweep", name] => sweep(name),
        [] => compare(Path::new("docs/plots"))?,
        [dir] if !dir.starts_with('-') => compare(Path::new(dir))?,
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(dir: &Path) -> Result<(), Box<dyn Error>> {
    println!(
        "| Scenario | {} | Target |",
        Client::ALL.map(Client::name).join(" | ")
    );
    println!("{}|", "|---".repeat(Client::ALL.len() + 2));
    for make in MAIN.iter().chain(&FURTHER) {
        let scenario = make(Scale::STATED);
        let cells = Client::ALL.map(|client| cell(&scenario, client).0);
        let targets: Vec<_> = scenario.targets.iter().map(ToString::to_string).collect();
        println!(
            "| {} | {} | {} |",
            scenario.name,
            cells.join(" | "),
            targets.join(", ")
        );
    }
    fs::create_dir_all(dir)?;
    let stated = Scale::STATED;
    for (file, scenario, seconds, title, labels) in [
        (
            "blip.svg",
            scenarios::blip(stated),
            30,
            "200 calls a second, and all get 503 for 5 s",
            &[" saved", " in the outage"][..],
        ),
        (
            "overload.svg",
            scenarios::overload(stated),
            90,
            "A server at 80% of its capacity stalls for 5 s",
            &[" of calls after 50 s succeed"],
        ),
        (
            "token-bucket.svg",
            scenarios::bucket(stated),
            70,
            "3,000 calls from 100 workers, limited to 50 a second",
            &[" succeed", " a call"],
        ),
    ] {
        plot::draw(&scenario, title, labels, seconds, &dir.join(file))?;
    }
    Ok(())
}

/// A client's figures, in bold if they meet the targets, and whether they do.
fn cell(scenario: &Scenario, client: Client) -> (String, bool) {
    let run = scenario.run(client);
    let (figures, met) = (scenario.figures(&run), scenario.is_met_by(&run));
    (
        if met {
            format!("**{figures}**")
        } else {
            figures
        },
        met,
    )
}

/// Lists the variants in which the layer misses a target.
fn sweep(name: &str) {
    println!("| Scenario | Varied | RetryLayer | Backoff |\n|---|---|---|---|");
    let (mut runs, mut misses) = (0, 0);
    for make in MAIN.iter().chain(&FURTHER) {
        let stated = make(Scale::STATED);
        if !stated.name.to_lowercase().contains(&name.to_lowercase()) {
            continue;
        }
        for knob in Knob::ALL {
            for (label, factor) in [("÷ 3", 1.0 / 3.0), ("÷ 2", 0.5), ("× 2", 2.0), ("× 3", 3.0)]
            {
                let scenario = make(Scale::STATED.with(knob, factor));
                if scenario == stated {
                    continue;
                }
                runs += 1;
                if let (figures, false) = cell(&scenario, Client::Layer) {
                    misses += 1;
                    let (baseline, _) = cell(&scenario, Client::Backoff);
                    println!(
                        "| {} | {knob:?} {label} | {figures} | {baseline} |",
                        scenario.name
                    );
                }
            }
        }
    }
    println!("\n{} of {runs} variants meet every target.", runs - misses);
}
