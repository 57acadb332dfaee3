//! Plots of load and success over time.

use std::{error::Error, path::Path};

use plotters::{coord::Shift, prelude::*};

use super::{Client, Run, Scenario};

const LOAD: RGBColor = RGBColor(213, 94, 0);
const SUCCESS: RGBColor = RGBColor(0, 114, 178);
const CLIENTS: [Client; 3] = [Client::Backoff, Client::Budget, Client::Layer];

/// Attempts received and calls that succeeded, in each second.
struct Rates {
    attempts: Vec<u32>,
    successes: Vec<u32>,
}

impl Rates {
    fn new(run: &Run, seconds: usize) -> Self {
        let successes = run.calls.iter().filter(|call| call.succeeded);
        Self {
            attempts: per_second(run.attempts.iter().map(|attempt| attempt.at), seconds),
            successes: per_second(successes.map(|call| call.ended), seconds),
        }
    }
}

fn per_second(times: impl Iterator<Item = f64>, seconds: usize) -> Vec<u32> {
    let mut counts = vec![0; seconds];
    for second in times
        .map(|time| time as usize)
        .filter(|second| *second < seconds)
    {
        counts[second] += 1;
    }
    counts
}

/// Draws the first `seconds` of a scenario as an SVG, with a panel for each of three clients.
///
/// `labels` has the words to put after the figure of each target.
pub fn draw(
    scenario: &Scenario,
    title: &str,
    labels: &[&str],
    seconds: usize,
    path: &Path,
) -> Result<(), Box<dyn Error>> {
    let runs = CLIENTS.map(|client| scenario.run(client));
    let rates = runs.each_ref().map(|run| Rates::new(run, seconds));
    let peak = rates
        .iter()
        .flat_map(|rates| rates.attempts.iter().chain(&rates.successes))
        .max();
    let top = peak.map_or(1, |peak| peak + peak / 4);

    let page = SVGBackend::new(path, (1020, 360)).into_drawing_area();
    page.fill(&WHITE)?;
    let body = page
        .margin(8, 0, 0, 0)
        .titled(&format!("{title} (simulated)"), ("sans-serif", 21))?;
    for (i, area) in body.split_evenly((1, CLIENTS.len())).iter().enumerate() {
        let area = area
            .margin(10, 0, 0, 0)
            .titled(CLIENTS[i].name(), ("sans-serif", 19, FontStyle::Bold))?;
        let figures = scenario
            .targets
            .iter()
            .zip(labels)
            .map(|(target, label)| target.measure.describe(&runs[i]) + label);
        panel(
            &area,
            &figures.collect::<Vec<_>>().join(", "),
            &rates[i],
            top,
        )?;
    }
    Ok(page.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    caption: &str,
    rates: &Rates,
    top: u32,
) -> Result<(), Box<dyn Error>> {
    let mut chart = ChartBuilder::on(area)
        .caption(caption, ("sans-serif", 16))
        .margin(6)
        .margin_right(16)
        .x_label_area_size(38)
        .y_label_area_size(40)
        .build_cartesian_2d(0..rates.attempts.len(), 0..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .x_labels(7)
        .y_labels(6)
        .label_style(("sans-serif", 14))
        .x_desc("seconds")
        .draw()?;
    for (label, counts, style) in [
        ("attempts a second", &rates.attempts, LOAD.stroke_width(4)),
        (
            "successes a second",
            &rates.successes,
            SUCCESS.stroke_width(2),
        ),
    ] {
        chart
            .draw_series(LineSeries::new(counts.iter().copied().enumerate(), style))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    Ok(chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .margin(2)
        .label_font(("sans-serif", 14))
        .draw()?)
}
