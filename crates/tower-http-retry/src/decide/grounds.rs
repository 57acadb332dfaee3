//! Whether a request that may have been processed can be sent again.

use std::time::Duration;

use http::Uri;

use crate::{classify, prepare::Snapshot, settings::Settings};

/// A request extension: the caller's word on whether this request may take effect twice.
///
/// ```
/// use tower_http_retry::Repeatable;
///
/// // A search that happens to be a POST.
/// let request = http::Request::post("https://api.example.com/search")
///     .extension(Repeatable::Yes)
///     .body(String::new())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeatable {
    /// A repeat does no harm, whatever the method.
    Yes,
    /// Repeat it only where it surely was not processed, whatever the method, key or server says.
    No,
}

/// What a request has to say for a repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grounds {
    /// Its method or its caller says that a repeat is harmless.
    Idempotent,
    /// Its key goes to an upstream that is declared to deduplicate.
    Deduplicated,
    None,
    /// Not even the server's invitation counts.
    Forbidden,
}

impl Grounds {
    pub(crate) fn of(head: &Snapshot, settings: &Settings) -> Self {
        match head.extension() {
            Some(Repeatable::No) => Self::Forbidden,
            Some(Repeatable::Yes) => Self::Idempotent,
            None if is_idempotent(head) => Self::Idempotent,
            None if key_retention(head, settings).is_some() => Self::Deduplicated,
            None => Self::None,
        }
    }
}

fn is_idempotent(head: &Snapshot) -> bool {
    classify::is_idempotent(head.method(), head.uri(), |name| head.header(name))
}

/// The request's key, without quotes. A blank one is none.
pub(crate) fn key<'a>(head: &'a Snapshot, settings: &Settings) -> Option<&'a [u8]> {
    let key = match head.header(&settings.key.header)?.trim_ascii() {
        [b'"', bare @ .., b'"'] | bare => bare,
    };
    (!key.is_empty()).then_some(key)
}

/// How long the upstream keeps this request's key, if it has one and the upstream is declared.
pub(crate) fn key_retention(head: &Snapshot, settings: &Settings) -> Option<Duration> {
    let retention = settings.declarations.retention(head.uri())?;
    key(head, settings).map(|_| retention)
}

/// The upstreams that are declared to deduplicate, and how long they keep a key.
#[derive(Clone, Debug)]
pub(crate) struct Declarations {
    pub(crate) everywhere: bool,
    pub(crate) retention: Duration,
    pub(crate) origins: Vec<(Origin, Duration)>,
}

impl Declarations {
    /// How long the upstream of `uri` keeps a key, if it is declared.
    pub(crate) fn retention(&self, uri: &Uri) -> Option<Duration> {
        let own = self.origins.iter().rfind(|(origin, _)| origin.matches(uri));
        let retention = own.map(|(_, retention)| *retention);
        retention.or(self.everywhere.then_some(self.retention))
    }
}

impl Default for Declarations {
    fn default() -> Self {
        Self {
            everywhere: false,
            retention: Duration::MAX,
            origins: Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Origin {
    scheme: String,
    host: String,
    port: Option<u16>,
}

impl Origin {
    /// A path is refused, since it would read as a declaration for that path alone.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.trim().parse().ok()?;
        if uri.path() != "/" || uri.query().is_some() {
            return None;
        }
        Some(Self {
            scheme: uri.scheme_str()?.to_owned(),
            host: uri.host()?.to_owned(),
            port: port(&uri),
        })
    }

    fn matches(&self, uri: &Uri) -> bool {
        let same = |ours: &str, theirs: Option<&str>| {
            theirs.is_some_and(|theirs| ours.eq_ignore_ascii_case(theirs))
        };
        same(&self.scheme, uri.scheme_str())
            && same(&self.host, uri.host())
            && self.port == port(uri)
    }
}

/// The port that a URI names, or its scheme's default.
pub(crate) fn port(uri: &Uri) -> Option<u16> {
    uri.port_u16().or(match uri.scheme_str() {
        Some("http") => Some(80),
        Some("https") => Some(443),
        _ => None,
    })
}
