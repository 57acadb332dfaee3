//! JSON without its spacing, its escapes and the order of its members.
//!
//! The form is JSON with no white space, in which only `"` and `\` are escaped, numbers keep their
//! text, and members are sorted by the bytes of their names as written there. A long object is
//! replaced by `#` and the SHA-256 of its form.
//!
//! The parser is our own because serde_json's reading of numbers and of order changes with cargo
//! features that any other crate may turn on, and because it does not report duplicate names.

use std::cmp::Ordering;

use sha2::{Digest as _, Sha256};

const MAX_DEPTH: usize = 128;

/// A longer object is replaced by its digest, so that the objects around it do not copy it again.
const MAX_OBJECT_BYTES: usize = 2048;

/// `None` if `body` is malformed, too deep, or has a duplicate name or half a surrogate pair.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    (body.is_ascii() || std::str::from_utf8(body).is_ok()).then_some(())?;
    let mut parser = Parser {
        input: body,
        copied: 0,
        out: Vec::with_capacity(body.len() * 2),
        members: Vec::with_capacity(24),
    };
    let first = parser.token(0)?;
    let end = parser.value(first, 0)?;
    parser.copy_to(end);
    parser.token(end).is_none().then_some(parser.out)
}

/// Each method takes the index in `input` at which its part starts, and returns the one after it.
struct Parser<'a> {
    input: &'a [u8],
    /// Input is copied late and in long runs. What follows this index is not yet in `out`.
    copied: usize,
    out: Vec<u8>,
    /// The members of all objects that are still open.
    members: Vec<Member>,
}

/// Where a member is in the output.
#[derive(Clone, Copy)]
struct Member {
    start: usize,
    /// The index of the name's closing quote.
    name_end: usize,
    /// After the comma or brace that follows the value.
    end: usize,
    /// The first eight bytes of the name, which decide most comparisons.
    prefix: u64,
}

impl Member {
    #[cold]
    fn cmp_names(&self, other: &Self, out: &[u8]) -> Ordering {
        let name = |member: &Self| &out[member.start + 1..member.name_end];
        name(self).cmp(name(other))
    }
}

impl Parser<'_> {
    #[inline(always)]
    fn value(&mut self, (first, at): (u8, usize), depth: usize) -> Option<usize> {
        match first {
            b'"' => self.string(at),
            b'[' if depth < MAX_DEPTH => self.array(at, depth + 1),
            b'{' if depth < MAX_DEPTH => self.object(at, depth + 1),
            _ => match &self.input[at..] {
                [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(at + 4),
                [b'f', b'a', b'l', b's', b'e', ..] => Some(at + 5),
                number => Some(self.input.len() - after_number(number)?.len()),
            },
        }
    }

    fn array(&mut self, at: usize, depth: usize) -> Option<usize> {
        let mut next = self.token(at + 1)?;
        if let (b']', bracket) = next {
            return Some(bracket + 1);
        }
        loop {
            let end = self.value(next, depth)?;
            match self.token(end)? {
                (b',', comma) => next = self.token(comma + 1)?,
                (b']', bracket) => return Some(bracket + 1),
                _ => return None,
            }
        }
    }

    fn object(&mut self, at: usize, depth: usize) -> Option<usize> {
        let (start, first_member) = (self.output_index(at), self.members.len());
        let mut next = self.token(at + 1)?;
        if let (b'}', brace) = next {
            return Some(brace + 1);
        }
        let end = loop {
            let (b'"', name) = next else { return None };
            match self.member(name, depth)? {
                (b',', comma) => next = self.token(comma + 1)?,
                (b'}', brace) => break brace + 1,
                _ => return None,
            }
        };
        self.copy_to(end);
        sort(&mut self.members[first_member..], &mut self.out)?;
        self.members.truncate(first_member);
        if self.out.len() - start > MAX_OBJECT_BYTES {
            let digest = Sha256::digest(&self.out[start..]);
            self.out.truncate(start);
            self.out.push(b'#');
            self.out.extend_from_slice(&digest);
        }
        Some(end)
    }

    /// Returns the token after the member.
    fn member(&mut self, at: usize, depth: usize) -> Option<(u8, usize)> {
        let start = self.output_index(at);
        let at = self.string(at)?;
        let name_end = self.output_index(at) - 1;
        let (b':', colon) = self.token(at)? else {
            return None;
        };
        let value = self.token(colon + 1)?;
        let at = self.value(value, depth)?;
        let (next, at) = self.token(at)?;
        let (end, prefix) = (self.output_index(at) + 1, 0);
        self.members.push(Member {
            start,
            name_end,
            end,
            prefix,
        });
        Some((next, at))
    }

    #[inline(always)]
    fn string(&mut self, mut at: usize) -> Option<usize> {
        at += 1;
        loop {
            at = end_of_plain_text(self.input, at);
            match self.input.get(at)? {
                b'"' => return Some(at + 1),
                b'\\' => at = self.escape(at)?,
                _control => return None,
            }
        }
    }

    #[cold]
    fn escape(&mut self, at: usize) -> Option<usize> {
        let (character, length) = match self.input.get(at + 1)? {
            byte @ (b'"' | b'\\' | b'/') => (char::from(*byte), 2),
            b'b' => ('\x08', 2),
            b'f' => ('\x0c', 2),
            b'n' => ('\n', 2),
            b'r' => ('\r', 2),
            b't' => ('\t', 2),
            _ => {
                let units = self.input[at..].chunks(6).map_while(code_unit);
                let character = char::decode_utf16(units).next()?.ok()?;
                (character, 6 * character.len_utf16())
            }
        };
        self.leave_out(at, at + length);
        if let '"' | '\\' = character {
            self.out.push(b'\\');
        }
        (self.out).extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        Some(at + length)
    }

    /// The next byte that is not white space, and its index.
    #[inline(always)]
    fn token(&mut self, at: usize) -> Option<(u8, usize)> {
        match *self.input.get(at)? {
            byte if byte > b' ' => Some((byte, at)),
            _ => self.token_after_spaces(at),
        }
    }

    #[cold]
    fn token_after_spaces(&mut self, at: usize) -> Option<(u8, usize)> {
        let is_token = |byte: &u8| !matches!(byte, b' ' | b'\t' | b'\n' | b'\r');
        let end = at + self.input[at..].iter().position(is_token)?;
        self.leave_out(at, end);
        Some((self.input[end], end))
    }

    fn leave_out(&mut self, start: usize, end: usize) {
        self.copy_to(start);
        self.copied = end;
    }

    fn copy_to(&mut self, end: usize) {
        self.out.extend_from_slice(&self.input[self.copied..end]);
        self.copied = end;
    }

    /// Where the byte at this index will be in the output.
    fn output_index(&self, at: usize) -> usize {
        self.out.len() + (at - self.copied)
    }
}

/// Sorts the members of the object at the end of `out`. `None` if two have one name.
fn sort(members: &mut [Member], out: &mut Vec<u8>) -> Option<()> {
    for member in members.iter_mut() {
        let length = member.name_end - member.start - 1;
        let padding = u64::MAX.checked_shr(8 * length.min(8) as u32);
        member.prefix = word_at(out, member.start + 1).swap_bytes() & !padding.unwrap_or(0);
    }
    let (start, end) = (members[0].start, out.len());
    let text = out.as_slice();
    let order = |a: &Member, b: &Member| match a.prefix == b.prefix {
        true => a.cmp_names(b, text),
        false => a.prefix.cmp(&b.prefix),
    };
    if members.is_sorted_by(|a, b| order(a, b).is_lt()) {
        return Some(());
    }
    members.sort_unstable_by(order);
    (members.is_sorted_by(|a, b| order(a, b).is_lt())).then_some(())?;

    out[end - 1] = b',';
    for member in members {
        out.extend_from_within(member.start..member.end);
    }
    out.copy_within(end.., start);
    out.truncate(end);
    out[end - 1] = b'}';
    Some(())
}

fn code_unit(escape: &[u8]) -> Option<u16> {
    let mut unit = [0; 2];
    hex::decode_to_slice(escape.strip_prefix(br"\u")?, &mut unit).ok()?;
    Some(u16::from_be_bytes(unit))
}

/// What follows the number at the start of `text`.
#[inline(always)]
fn after_number(text: &[u8]) -> Option<&[u8]> {
    fn after_digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let mut rest = match text.strip_prefix(b"-").unwrap_or(text) {
        [b'0', rest @ ..] => rest,
        digits => after_digits(digits)?,
    };
    if let [b'.', digits @ ..] = rest {
        rest = after_digits(digits)?;
    }
    if let [b'e' | b'E', b'+' | b'-', digits @ ..] | [b'e' | b'E', digits @ ..] = rest {
        rest = after_digits(digits)?;
    }
    Some(rest)
}

/// The index of the next quote, backslash or control character, or of the end of `text`. It looks
/// at eight bytes at a time.
#[inline(always)]
fn end_of_plain_text(text: &[u8], mut at: usize) -> usize {
    const ONES: u64 = u64::MAX / 255;
    while let Some(word) = text[at..].first_chunk() {
        let word = u64::from_le_bytes(*word);
        // A byte below the limit borrows, and so sets its top bit. No byte before it does.
        let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit);
        // Flipping this bit puts the quote right after the control characters.
        let control_or_quote = below(word ^ (ONES * 2), 0x21);
        let backslash = below(word ^ (ONES * u64::from(b'\\')), 1);
        let found = (control_or_quote | backslash) & !word & (ONES << 7);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    let is_plain = |byte: &&u8| !matches!(byte, 0..0x20 | b'"' | b'\\');
    at + text[at..].iter().take_while(is_plain).count()
}

/// Eight bytes, little-endian, padded with zeros past the end.
#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> u64 {
    match bytes[at..].first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => (bytes[at..].iter().rev()).fold(0, |word, byte| (word << 8) | u64::from(*byte)),
    }
}
