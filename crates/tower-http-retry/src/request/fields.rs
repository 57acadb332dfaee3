//! A request's headers as flat bytes, which are far cheaper to make than a clone of the map.

use std::iter;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Room for the headers of most requests, so that they need no allocation of their own. With more, a
/// call would pass 1 KiB, above which allocators are much slower.
const INLINE: usize = 416;
/// Before each header: its name's length in 16 bits, whether it is sensitive in 1, and its value's
/// length in the rest.
const PREFIX: usize = size_of::<u64>();

pub(super) struct Fields {
    inline: [u8; INLINE],
    /// The first header that did not fit, and all after it.
    overflow: Box<[u8]>,
}

pub(super) struct Field<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) sensitive: bool,
}

impl Fields {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self {
            inline: [0; INLINE],
            overflow: Box::default(),
        }
    }

    pub(super) fn fill(&mut self, headers: &HeaderMap) {
        let (mut fields, mut free) = (headers.iter().map(Field::of), &mut self.inline[..]);
        for field in &mut fields {
            let Some((slot, rest)) = free.split_at_mut_checked(field.len()) else {
                // What is left stays zero, which reads as the end.
                return self.overflow(iter::once(field).chain(fields));
            };
            field.write(slot);
            free = rest;
        }
    }

    #[cold]
    fn overflow<'a>(&mut self, fields: impl Iterator<Item = Field<'a>>) {
        let mut bytes = Vec::new();
        for field in fields {
            let start = bytes.len();
            bytes.resize(start + field.len(), 0);
            field.write(&mut bytes[start..]);
        }
        self.overflow = bytes.into();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Field<'_>> {
        let parts = [&self.inline[..], &self.overflow];
        parts
            .into_iter()
            .flat_map(|mut rest| iter::from_fn(move || Field::read(&mut rest)))
    }
}

impl<'a> Field<'a> {
    #[inline]
    fn of((name, value): (&'a HeaderName, &'a HeaderValue)) -> Self {
        Self {
            name: name.as_str().as_bytes(),
            value: value.as_bytes(),
            sensitive: value.is_sensitive(),
        }
    }

    fn len(&self) -> usize {
        PREFIX + self.name.len() + self.value.len()
    }

    #[inline]
    fn write(&self, slot: &mut [u8]) {
        // `http` refuses names that are longer than 16 bits can say.
        let sizes = self.name.len() as u64
            | u64::from(self.sensitive) << 16
            | (self.value.len() as u64) << 17;
        let (prefix, rest) = slot.split_at_mut(PREFIX);
        let (name, value) = rest.split_at_mut(self.name.len());
        prefix.copy_from_slice(&sizes.to_ne_bytes());
        name.copy_from_slice(self.name);
        value.copy_from_slice(self.value);
    }

    fn read(rest: &mut &'a [u8]) -> Option<Self> {
        let sizes = u64::from_ne_bytes(*rest.split_off(..PREFIX)?.first_chunk()?);
        (sizes != 0).then_some(Self {
            name: rest.split_off(..usize::from(sizes as u16))?,
            value: rest.split_off(..(sizes >> 17) as usize)?,
            sensitive: sizes >> 16 & 1 == 1,
        })
    }
}
