//! The record of a run, and the figures that are read from it. Times are in seconds.

use std::{fmt, ops::Range};

/// What callers and the upstream lived through.
#[derive(Debug)]
pub struct Run {
    /// Every call, as its caller saw it.
    pub calls: Vec<Call>,
    /// Every attempt, as the upstream saw it.
    pub attempts: Vec<Attempt>,
}

/// One call.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// When it was made.
    pub began: f64,
    /// When its caller had the answer.
    pub ended: f64,
    /// Whether that was a success.
    pub succeeded: bool,
    /// Whether the upstream had nothing against this call in particular.
    pub healthy: bool,
}

/// One attempt.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// When it arrived.
    pub at: f64,
    /// Whether it got a 429.
    pub refused: bool,
}

/// A figure of a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Measure {
    /// The percentage that succeeded of the healthy calls begun in this time.
    Success(Range<f64>),
    /// Attempts received for each call made, in this time.
    Load(Range<f64>),
    /// This percentile of the milliseconds taken by the healthy calls begun in this time.
    Latency(f64, Range<f64>),
    /// 429s for each call.
    Refusals,
    /// The length of the run, as a multiple of this ideal.
    Time(f64),
}

/// A floor for [`Measure::Success`], and a ceiling for any other measure.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// What is measured.
    pub measure: Measure,
    /// The worst value that is good enough.
    pub bound: f64,
}

impl Run {
    /// When the last call ended.
    pub fn length(&self) -> f64 {
        self.calls.iter().map(|call| call.ended).fold(0.0, f64::max)
    }

    fn healthy_calls(&self, time: &Range<f64>) -> impl Iterator<Item = &Call> {
        self.calls
            .iter()
            .filter(|call| call.healthy && time.contains(&call.began))
    }
}

impl Measure {
    /// The figure, or NaN if there were no calls to take it from.
    pub fn of(&self, run: &Run) -> f64 {
        let ratio = |part: usize, whole: usize| part as f64 / whole as f64;
        match self {
            Self::Success(time) => {
                let succeeded = run.healthy_calls(time).filter(|call| call.succeeded);
                100.0 * ratio(succeeded.count(), run.healthy_calls(time).count())
            }
            Self::Load(time) => ratio(
                run.attempts
                    .iter()
                    .filter(|attempt| time.contains(&attempt.at))
                    .count(),
                run.calls
                    .iter()
                    .filter(|call| time.contains(&call.began))
                    .count(),
            ),
            Self::Latency(percentile, time) => {
                let mut times: Vec<f64> = run
                    .healthy_calls(time)
                    .map(|call| call.ended - call.began)
                    .collect();
                times.sort_by(f64::total_cmp);
                let rank = (percentile / 100.0 * times.len() as f64).ceil() as usize;
                times
                    .get(rank.saturating_sub(1))
                    .map_or(f64::NAN, |seconds| (seconds * 1000.0).round())
            }
            Self::Refusals => ratio(
                run.attempts
                    .iter()
                    .filter(|attempt| attempt.refused)
                    .count(),
                run.calls.len(),
            ),
            Self::Time(ideal) => run.length() / ideal,
        }
    }

    /// The figure with its unit.
    pub fn describe(&self, run: &Run) -> String {
        self.format(self.of(run))
    }

    /// A value of this measure with its unit.
    pub fn format(&self, value: f64) -> String {
        match self {
            // Rounded down, so that 100% means every call.
            Self::Success(_) => format!("{}%", (value * 100.0 + 1e-6).floor() / 100.0),
            Self::Load(_) => format!("{value:.2}× load"),
            Self::Latency(100.0, _) => format!("slowest {value} ms"),
            Self::Latency(percentile, _) => format!("p{percentile} {value} ms"),
            Self::Refusals => format!("{value:.3} 429s"),
            Self::Time(_) => format!("{value:.2}× time"),
        }
    }
}

impl Target {
    /// Whether `run` is good enough.
    pub fn is_met_by(&self, run: &Run) -> bool {
        match self.measure {
            Measure::Success(_) => self.measure.of(run) >= self.bound,
            _ => self.measure.of(run) <= self.bound,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if let Measure::Success(_) = self.measure {
            '≥'
        } else {
            '≤'
        };
        write!(f, "{sign} {}", self.measure.format(self.bound))
    }
}
