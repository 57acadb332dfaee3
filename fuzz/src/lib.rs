//! What the fuzz targets share. `docs/assurance.md` says how to run them.

pub mod server;

use http::{HeaderMap, HeaderValue};

/// Runs a case on a paused clock, so that its waits take no time and can be measured exactly.
pub fn run(case: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("a runtime without I/O")
        .block_on(case);
}

/// A fuzzer's bytes, read as choices and lines. Text stays in one piece, so dictionaries work.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The next byte, or zero past the end.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// One of `choices`, or the first past the end.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()].clone()
    }

    /// The next line, without its end.
    pub fn line(&mut self) -> &'a [u8] {
        let mut parts = self.0.splitn(2, |byte| *byte == b'\n');
        let line = parts.next().unwrap_or_default();
        self.0 = parts.next().unwrap_or_default();
        line
    }

    /// Headers, up to an empty line. The first byte of each line picks one of `names`.
    pub fn headers(&mut self, names: &[&'static str]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        while let line @ [_, ..] = self.line() {
            let mut line = Input(line);
            let name = line.pick(names);
            if let Ok(value) = HeaderValue::from_bytes(line.0) {
                headers.append(name, value);
            }
        }
        headers
    }
}

/// Reads digits and nothing else. A number too large to hold is `u64::MAX`.
pub fn whole_number(text: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(text).ok()?;
    let is_plain = !text.is_empty() && text.iter().all(u8::is_ascii_digit);
    is_plain.then(|| digits.parse().unwrap_or(u64::MAX))
}

/// The numbers in those `name` headers that hold only whole numbers, with commas between them.
pub fn plain_numbers(headers: &HeaderMap, name: &str) -> Vec<u64> {
    let lists = headers.get_all(name).iter().filter_map(|value| {
        let items = value.as_bytes().split(|byte| *byte == b',');
        let numbers = items.map(|item| whole_number(item.trim_ascii()));
        numbers.collect::<Option<Vec<_>>>()
    });
    lists.flatten().collect()
}
