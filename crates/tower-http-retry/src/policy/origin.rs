use http::Uri;

/// A scheme, a host and a port.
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
        Self::of(&uri)
    }

    /// `None` for a relative URI.
    pub(crate) fn of(uri: &Uri) -> Option<Self> {
        Some(Self {
            scheme: uri.scheme_str()?.to_owned(),
            host: uri.host()?.to_owned(),
            port: port(uri),
        })
    }

    pub(crate) fn matches(&self, uri: &Uri) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_has_neither_path_nor_query() {
        assert!(Origin::parse("https://api.test/").is_some());
        assert!(Origin::parse("https://api.test/v1").is_none());
        assert!(Origin::parse("https://api.test/?v=1").is_none());
    }
}
