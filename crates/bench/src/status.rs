//! What Linux reports of this process.

use std::fs;

use tower::BoxError;

/// A field of `/proc/self/status` that counts KiB, such as `VmRSS`.
pub fn kib(field: &str) -> Result<u32, BoxError> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.ok_or_else(|| format!("no {field} in /proc/self/status"))?;
    Ok(value.trim_end_matches("kB").trim().parse()?)
}
