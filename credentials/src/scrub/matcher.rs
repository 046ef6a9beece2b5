//! Recognises a secret however it is spelt.
//!
//! A secret has a few *forms*: itself, in lower case, in hex, and in base64 at each alignment. Each
//! character of a form may then be written as it is, percent-encoded, JSON-escaped or as an HTML
//! entity. Encoders differ in which characters they escape, so no list of whole spellings would do.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use secrecy::zeroize::Zeroizing;

use super::prefilter::Prefilter;

/// The shortest lower-case or base64 form that is searched for. A shorter form would be found in any text.
const SHORTEST_DERIVED_FORM: usize = 6;
const ESCAPES: &[u8] = b"%\\&";
/// The most bytes that one character takes, as in `\\\u0041`.
pub(super) const LONGEST_ESCAPE: usize = 8;
/// Only this many of a form's first characters affect how much of a stream is held back.
const TELLING_LENGTH: usize = 4;

/// The search's budget of steps for each byte of text. Ordinary text takes far less than one step a byte, but a secret
/// and a text that both repeat themselves could take thousands.
const STEPS_PER_BYTE: usize = 8;
const SPARE_STEPS: usize = 4096;

/// Searches a text for every spelling of one credential's secrets.
pub(crate) struct SecretMatcher {
    forms: Vec<SecretSpelling>,
    /// Which characters a form can begin with.
    firsts: [bool; 256],
    pub(super) prefilter: Prefilter,
}

struct SecretSpelling {
    text: Zeroizing<Vec<u8>>,
    alphabet: Alphabet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Alphabet {
    Exact,
    /// Hex digits, in either letter case.
    Hex,
    /// The standard or the URL-safe base64 alphabet, perhaps wrapped into lines.
    Base64,
}

/// The positions that a search has found in a text.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct MatchLengths {
    pub whole: Vec<Range<usize>>,
    /// The first position from which the rest of the text may be the beginning of a spelling.
    pub unfinished: Option<usize>,
    /// The first position at which a form's first characters appear and the text ends before the form would. The
    /// characters after those first ones are not compared with the form.
    pub telling: Option<usize>,
    /// The position at which the search ran out of steps.
    pub unsearched: Option<usize>,
}

/// The matches, whole or partial, that begin at one position in a text.
#[derive(Default, PartialEq, Eq)]
struct SecretMatch {
    /// The length of the longest whole spelling, or 0.
    whole: usize,
    unfinished: bool,
    telling: bool,
}

impl SecretMatcher {
    pub fn new(texts: &[Vec<u8>]) -> Self {
        let mut forms: Vec<SecretSpelling> = Vec::new();
        let mut add = |text: Vec<u8>, alphabet, shortest| {
            if text.len() >= shortest
                && forms.iter().all(|form| *form.text != text || form.alphabet != alphabet)
            {
                forms.push(SecretSpelling { text: text.into(), alphabet });
            }
        };
        for text in texts {
            add(text.clone(), Alphabet::Exact, 1);
            // An echo in a header's name arrives in lower case.
            add(text.to_ascii_lowercase(), Alphabet::Exact, SHORTEST_DERIVED_FORM);
            add(text.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect(), Alphabet::Hex, 12);
            for offset in 0..3_usize {
                // Keep only the characters that depend on the secret alone, whatever text surrounds it.
                let encoded = BASE64_STANDARD_NO_PAD.encode([&vec![0; offset], text.as_slice()].concat());
                let own = encoded.bytes().take((offset + text.len()) * 8 / 6).skip((offset * 8).div_ceil(6));
                add(own.collect(), Alphabet::Base64, SHORTEST_DERIVED_FORM);
            }
        }

        let mut firsts = [false; 256];
        for first in
            forms.iter().filter_map(|form| Some(form.alphabet.variants(*form.text.first()?))).flatten()
        {
            if let Some(is_first) = firsts.get_mut(usize::from(first)) {
                *is_first = true;
            }
        }
        let mut prefilter = Prefilter::default();
        for form in &forms {
            prefilter.add_form(&Zeroizing::new(Vec::from_iter(
                form.text.iter().map(|byte| form.alphabet.variants(*byte)),
            )));
        }
        let mut matcher = Self { forms, firsts, prefilter };
        for (first, second) in
            (0..=u8::MAX).flat_map(|first| (0..=u8::MAX).map(move |second| (first, second)))
        {
            if (matcher.is_first(first) || ESCAPES.contains(&first))
                && matcher.match_start(&[first, second], &mut 0) != SecretMatch::default()
            {
                matcher.prefilter.add_pair([first, second]);
            }
        }
        matcher
    }

    /// The length of the longest form with every character escaped in six bytes, as in `\u0041`.
    pub fn longest_spelling(&self) -> usize {
        6 * self.forms.iter().map(|form| form.text.len()).max().unwrap_or(0)
    }

    /// An upper bound on the length of any spelling, even one with a line break before each character.
    pub fn longest_match(&self) -> usize {
        2 * LONGEST_ESCAPE * self.forms.iter().map(|form| form.text.len()).max().unwrap_or(0)
    }

    /// `candidates` come from a prefilter that includes this matcher's.
    pub fn search(&self, text: &[u8], candidates: &[usize]) -> MatchLengths {
        let may_begin = |at: &usize| {
            text.get(*at..).and_then(<[u8]>::first_chunk).is_some_and(|pair| self.prefilter.may_begin(*pair))
        };
        let candidates = candidates.iter().copied().filter(may_begin);
        let mut found = MatchLengths::default();
        let mut steps = 0;
        for at in candidates.chain(text.len().checked_sub(1)) {
            if steps > STEPS_PER_BYTE * text.len() + SPARE_STEPS {
                return MatchLengths { unsearched: Some(at), ..found };
            }
            let here = self.match_start(text.get(at..).unwrap_or_default(), &mut steps);
            found.whole.extend((here.whole > 0).then(|| at..at + here.whole));
            found.unfinished = found.unfinished.or(here.unfinished.then_some(at));
            found.telling = found.telling.or(here.telling.then_some(at));
        }
        found
    }

    fn match_start(&self, text: &[u8], steps: &mut usize) -> SecretMatch {
        // The first character is read once for all forms, and usually rules them all out.
        let mut reader = SpellingReader { text, ran_out: false };
        let mut may_match = false;
        reader.character(0, |byte, _| may_match |= self.is_first(byte));
        let mut found = SecretMatch { unfinished: reader.ran_out, ..SecretMatch::default() };
        for form in self.forms.iter().filter(|form| may_match && form.may_begin(text)) {
            *steps += form.follow(text, &mut found);
        }
        found
    }

    fn is_first(&self, byte: u8) -> bool {
        self.firsts.get(usize::from(byte)) == Some(&true)
    }
}

impl SecretSpelling {
    /// Rules the form out quickly by the first letters and digits of `text`, which cannot be part of an escape.
    fn may_begin(&self, text: &[u8]) -> bool {
        let mut plain =
            text.iter().take(4).take_while(|byte| byte.is_ascii_alphanumeric()).zip(self.text.iter());
        plain.all(|(byte, wanted)| self.alphabet.variants(*wanted).contains(byte))
    }

    /// Matches the form against the start of `text`, and adds the result to `found`. It follows every reading of `text`
    /// at once, since `%` or `\` may be a character or begin an escape. Returns the number of steps taken.
    fn follow(&self, text: &[u8], found: &mut SecretMatch) -> usize {
        let telling_length = TELLING_LENGTH.min(self.text.len() / 4 + 1);
        let mut steps = 0;
        let mut ends = MatchEnds::default();
        ends.add(0);
        for (matched, wanted) in self.text.iter().enumerate() {
            if matched == telling_length && !found.telling {
                let rest = ends.iter().max().and_then(|end| text.get(end..)).unwrap_or_default();
                found.telling = self.alphabet.may_spell_fewer(self.text.len() - matched, rest, &mut steps);
            }
            let mut next = MatchEnds::default();
            let variants = self.alphabet.variants(*wanted);
            for end in ends.iter() {
                let mut reader = SpellingReader { text, ran_out: false };
                let may_wrap = self.alphabet == Alphabet::Base64 && matched > 0;
                let after_break = may_wrap.then(|| reader.line_break(end)).flatten();
                for start in [Some(end), after_break].into_iter().flatten() {
                    reader.character(start, |byte, end| {
                        if variants.contains(&byte) {
                            next.add(end)
                        }
                    });
                }
                found.unfinished |= reader.ran_out;
            }
            if next.count == 0 {
                return steps;
            }
            steps += next.count;
            ends = next;
        }
        found.whole = ends.iter().fold(found.whole, usize::max);
        steps
    }
}

impl Alphabet {
    /// Whether `text` may spell fewer than `length` characters, whichever they are. In doubt, the answer is yes.
    fn may_spell_fewer(self, length: usize, text: &[u8], steps: &mut usize) -> bool {
        if text.len() > 2 * LONGEST_ESCAPE * length {
            return false;
        }
        // `characters` is a lower bound on the characters so far. The next `escaped` bytes may belong to an escape.
        let mut characters = 0;
        let mut escaped = 0;
        let mut last = 0;
        for byte in text {
            *steps += 1;
            let is_possible = match (self, byte) {
                (Self::Base64, b'\r' | b'\n') => last != b'\n',
                (_, ..b' ' | 0x7f..) => false,
                _ if ESCAPES.contains(byte) => {
                    escaped = LONGEST_ESCAPE;
                    true
                }
                _ if escaped > 0 => true,
                _ => {
                    characters += 1;
                    self.holds(*byte)
                }
            };
            if !is_possible || characters >= length {
                return false;
            }
            escaped = escaped.saturating_sub(1);
            last = *byte;
        }
        true
    }

    fn holds(self, printable: u8) -> bool {
        match self {
            Self::Exact => true,
            Self::Hex => printable.is_ascii_hexdigit(),
            Self::Base64 => printable.is_ascii_alphanumeric() || b"+/-_".contains(&printable),
        }
    }

    fn variants(self, byte: u8) -> [u8; 2] {
        match (self, byte) {
            (Self::Hex, _) => [byte, byte.to_ascii_uppercase()],
            (Self::Base64, b'+') => *b"+-",
            (Self::Base64, b'/') => *b"/_",
            (Self::Exact, b' ') => *b" +",
            // An origin that decodes a header as a form turns a plus into a space.
            (Self::Exact, b'+') => *b"+ ",
            _ => [byte; 2],
        }
    }
}

/// The positions at which the readings so far have ended. Only a run of backslashes gives more than two.
#[derive(Default)]
struct MatchEnds {
    places: [usize; 12],
    count: usize,
}

impl MatchEnds {
    fn add(&mut self, place: usize) {
        if !self.iter().any(|known| known == place)
            && let Some(free) = self.places.get_mut(self.count)
        {
            *free = place;
            self.count += 1;
        }
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        self.places.iter().take(self.count).copied()
    }
}

/// Reads characters that may be escaped. Each method reads one item at `at`, and most return the position after it.
struct SpellingReader<'a> {
    text: &'a [u8],
    ran_out: bool,
}

impl SpellingReader<'_> {
    /// Calls `read` with each character that the bytes at `at` could spell, and the position after that spelling.
    fn character(&mut self, at: usize, mut read: impl FnMut(u8, usize)) {
        let Some(first) = self.byte(at) else { return };
        read(first, at + 1);
        let mut maybe = |reading: Option<(u8, usize)>| {
            if let Some((byte, end)) = reading {
                read(byte, end);
            }
        };
        match first {
            // The character may be percent-encoded once or twice.
            b'%' => {
                let once = self.hex(at + 1);
                maybe(once);
                maybe(once.filter(|(byte, _)| *byte == b'%').and_then(|(_, end)| self.hex(end)));
            }
            // An escape has one backslash in JSON, and two or three in JSON that is inside a JSON string.
            b'\\' => {
                for after in (at + 1..).take(3) {
                    match self.byte(after) {
                        Some(b'\\') => {
                            maybe(Some((b'\\', after + 1)));
                            continue;
                        }
                        Some(b'u') => maybe(self.word(after, b"u00").and_then(|digits| self.hex(digits))),
                        Some(b'x') => maybe(self.hex(after + 1)),
                        other => maybe(other.filter(u8::is_ascii_punctuation).map(|byte| (byte, after + 1))),
                    }
                    break;
                }
            }
            b'&' => maybe(self.entity(at + 1).and_then(|(byte, end)| Some((byte, self.word(end, b";")?)))),
            _ => {}
        }
    }

    fn entity(&mut self, at: usize) -> Option<(u8, usize)> {
        let Some(number) = self.word(at, b"#") else {
            let names = [(b'&', "amp"), (b'<', "lt"), (b'>', "gt"), (b'"', "quot"), (b'\'', "apos")];
            return names.into_iter().find_map(|(byte, name)| Some((byte, self.word(at, name.as_bytes())?)));
        };
        if let Some(digits) = self.word(number, b"x") {
            return self.hex(digits);
        }
        let digits = (number..).take(3).map_while(|at| self.digit(at, 10));
        let (value, end) = digits.fold((0, number), |(value, end), digit| (value * 10 + digit, end + 1));
        Some((value.try_into().ok()?, end))
    }

    fn line_break(&mut self, at: usize) -> Option<usize> {
        let breaks: [&[u8]; 6] = [b"\n", b"\r\n", b"\\n", b"\\r\\n", b"%0A", b"%0D%0A"];
        self.byte(at).filter(|byte| matches!(byte, b'\n' | b'\r' | b'\\' | b'%'))?;
        breaks.into_iter().find_map(|line_break| self.word(at, line_break))
    }

    fn hex(&mut self, at: usize) -> Option<(u8, usize)> {
        Some(((self.digit(at, 16)? << 4 | self.digit(at + 1, 16)?) as u8, at + 2))
    }

    fn digit(&mut self, at: usize, radix: u32) -> Option<u32> {
        char::from(self.byte(at)?).to_digit(radix)
    }

    /// Reads `word` in any letter case.
    fn word(&mut self, at: usize, word: &[u8]) -> Option<usize> {
        word.iter().try_fold(at, |at, wanted| self.byte(at)?.eq_ignore_ascii_case(wanted).then_some(at + 1))
    }

    fn byte(&mut self, at: usize) -> Option<u8> {
        let byte = self.text.get(at).copied();
        self.ran_out |= byte.is_none();
        byte
    }
}
