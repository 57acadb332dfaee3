//! JSON without its spacing, its escapes and the order of its members.
//!
//! The form is JSON with no white space, in which only `"` and `\` are escaped, numbers keep their
//! text, and members are sorted by the bytes of their names as written there. A long object is
//! replaced by `#` and the SHA-256 of its form.
//!
//! The parser is our own because serde_json's reading of numbers and of order changes with cargo
//! features that any other crate may turn on, and because it does not report duplicate names.

use sha2::{Digest as _, Sha256};

const MAX_DEPTH: usize = 128;

/// A longer object is replaced by its digest, so that the objects around it do not copy it again.
const MAX_OBJECT_BYTES: usize = 2048;

/// `None` if `body` is malformed, too deep, or has a duplicate name or half a surrogate pair.
pub(super) fn canonical(body: &[u8]) -> Option<Vec<u8>> {
    std::str::from_utf8(body).ok()?;
    let mut parser = Parser {
        input: body,
        copied: 0,
        out: Vec::with_capacity(body.len() * 2),
        members: Vec::with_capacity(24),
    };
    let (_, start) = parser.token(0)?;
    let end = parser.value(start, 0)?;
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
    fn name<'a>(&self, out: &'a [u8]) -> &'a [u8] {
        &out[self.start + 1..self.name_end]
    }
}

impl Parser<'_> {
    #[inline(always)]
    fn value(&mut self, at: usize, depth: usize) -> Option<usize> {
        match self.input.get(at..)? {
            [b'"', ..] => self.string(at),
            [b'[', ..] if depth < MAX_DEPTH => self.array(at, depth + 1),
            [b'{', ..] if depth < MAX_DEPTH => self.object(at, depth + 1),
            [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(at + 4),
            [b'f', b'a', b'l', b's', b'e', ..] => Some(at + 5),
            number => Some(self.input.len() - after_number(number)?.len()),
        }
    }

    fn array(&mut self, at: usize, depth: usize) -> Option<usize> {
        let (first, mut at) = self.token(at + 1)?;
        if first == b']' {
            return Some(at + 1);
        }
        loop {
            let end = self.value(at, depth)?;
            match self.token(end)? {
                (b',', comma) => (_, at) = self.token(comma + 1)?,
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
        let (_, at) = self.token(colon + 1)?;
        let at = self.value(at, depth)?;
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
        let padding = u64::MAX.checked_shr(8 * member.name(out).len().min(8) as u32);
        member.prefix = word_at(out, member.start + 1).swap_bytes() & !padding.unwrap_or(0);
    }
    let is_before = |a: &Member, b: &Member| match a.prefix == b.prefix {
        true => a.name(out) < b.name(out),
        false => a.prefix < b.prefix,
    };
    if members.is_sorted_by(is_before) {
        return Some(());
    }
    let (start, end) = (members[0].start, out.len());
    members.sort_unstable_by(|a, b| {
        (a.prefix.cmp(&b.prefix)).then_with(|| a.name(out).cmp(b.name(out)))
    });
    members.is_sorted_by(is_before).then_some(())?;

    out[end - 1] = b',';
    for member in members {
        out.extend_from_within(member.start..member.end);
    }
    out.drain(start..end);
    out[end - 1] = b'}';
    Some(())
}

fn code_unit(escape: &[u8]) -> Option<u16> {
    let mut unit = [0; 2];
    hex::decode_to_slice(escape.strip_prefix(br"\u")?, &mut unit).ok()?;
    Some(u16::from_be_bytes(unit))
}

/// What follows the number at the start of `text`.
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
    loop {
        // The padding counts as a control character, so this ends.
        let word = word_at(text, at);
        // A byte below the limit borrows, and so sets its top bit. No byte before it does.
        let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit);
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let found = (below(word, 0x20) | equal(b'"') | equal(b'\\')) & !word & (ONES << 7);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
}

/// Eight bytes, little-endian, padded with zeros past the end.
#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> u64 {
    match bytes[at..].first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => (bytes[at..].iter().rev()).fold(0, |word, byte| (word << 8) | u64::from(*byte)),
    }
}
