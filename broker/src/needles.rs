//! Recognises a secret however it is spelt.
//!
//! A secret has a few *forms*: itself, in lower case, in hex, and in base64 at each alignment. Each
//! character of a form may then be written as it is, percent-encoded, JSON-escaped or as an HTML
//! entity. Encoders differ in which characters they escape, so no list of whole spellings would do.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use secrecy::zeroize::Zeroizing;

/// Shorter derived forms would be found in any text.
const SHORTEST_DERIVED_FORM: usize = 6;

pub(crate) struct Needles {
    forms: Vec<Form>,
    /// A bit for each pair of bytes with which a match can begin.
    beginnings: Box<[u64; 1024]>,
}

struct Form {
    text: Zeroizing<Vec<u8>>,
    alphabet: Alphabet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Alphabet {
    Exact,
    /// Either letter case.
    Hex,
    /// The standard or the URL-safe one, perhaps wrapped into lines.
    Base64,
}

/// What begins at one place in a text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Sighting {
    /// The length of the longest whole spelling, or 0.
    pub whole: usize,
    /// The text ends inside what may yet become a spelling.
    pub unfinished: bool,
    /// ... and enough of that has come for it to tell something about the secret.
    pub telling: bool,
}

impl Needles {
    pub fn new(texts: &[Vec<u8>]) -> Self {
        let mut forms: Vec<Form> = Vec::new();
        let mut add = |text: Vec<u8>, alphabet, shortest| {
            if text.len() >= shortest
                && forms.iter().all(|form| *form.text != text || form.alphabet != alphabet)
            {
                forms.push(Form { text: text.into(), alphabet });
            }
        };
        for text in texts {
            add(text.clone(), Alphabet::Exact, 1);
            // A header's name arrives in lower case.
            add(text.to_ascii_lowercase(), Alphabet::Exact, SHORTEST_DERIVED_FORM);
            add(text.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect(), Alphabet::Hex, 12);
            for offset in 0..3_usize {
                // Only the characters that depend on the secret alone, whatever stands around it.
                let encoded = BASE64_STANDARD_NO_PAD.encode([&vec![0; offset], text.as_slice()].concat());
                let own = encoded.bytes().take((offset + text.len()) * 8 / 6).skip((offset * 8).div_ceil(6));
                add(own.collect(), Alphabet::Base64, SHORTEST_DERIVED_FORM);
            }
        }

        let mut needles = Self { forms, beginnings: Box::new([0; 1024]) };
        let firsts =
            needles.forms.iter().filter_map(|form| Some(form.alphabet.variants(*form.text.first()?)));
        for first in firsts.flatten().chain(*b"%\\&+").collect::<std::collections::BTreeSet<_>>() {
            for second in 0..=u8::MAX {
                if needles.sight(&[first, second]) != Sighting::default() {
                    let (word, bit) = place_of(first, second);
                    needles.beginnings.get_mut(word).into_iter().for_each(|word| *word |= bit);
                }
            }
        }
        needles
    }

    /// Every place in `text` where a spelling begins, whole or unfinished.
    pub fn sightings<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (usize, Sighting)> + 'a {
        let may_begin = |pair: &[u8; 2]| {
            let (word, bit) = place_of(pair[0], pair[1]);
            self.beginnings.get(word).is_some_and(|word| word & bit != 0)
        };
        (text.array_windows().enumerate())
            .filter_map(move |(at, pair)| may_begin(pair).then_some(at))
            .chain(text.len().checked_sub(1))
            .map(|at| (at, self.sight(text.get(at..).unwrap_or_default())))
            .filter(|(_, sighting)| *sighting != Sighting::default())
    }

    fn sight(&self, text: &[u8]) -> Sighting {
        let mut sighting = Sighting::default();
        self.forms.iter().for_each(|form| form.follow(text, &mut sighting));
        sighting
    }
}

fn place_of(first: u8, second: u8) -> (usize, u64) {
    (usize::from(first) << 2 | usize::from(second >> 6), 1 << (second & 63))
}

impl Form {
    /// Follows every reading of `text` at once, since `%` or `\` may be a character or begin an escape.
    fn follow(&self, text: &[u8], sighting: &mut Sighting) {
        let mut ends = Ends::default();
        ends.add(0);
        for (matched, wanted) in self.text.iter().enumerate() {
            let mut next = Ends::default();
            let variants = self.alphabet.variants(*wanted);
            for end in ends.iter() {
                let mut reader = Reader { text, ran_out: false };
                let may_wrap = self.alphabet == Alphabet::Base64 && matched > 0;
                let after_break = may_wrap.then(|| reader.line_break(end)).flatten();
                for start in [Some(end), after_break].into_iter().flatten() {
                    reader.character(start, variants, &mut next);
                }
                sighting.unfinished |= reader.ran_out;
                sighting.telling |= reader.ran_out && matched > (self.text.len() / 4).min(3);
            }
            if next.count == 0 {
                return;
            }
            ends = next;
        }
        sighting.whole = ends.iter().fold(sighting.whole, usize::max);
    }
}

impl Alphabet {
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

/// The places where the readings so far have ended. Only a run of backslashes gives more than two.
#[derive(Default)]
struct Ends {
    places: [usize; 12],
    count: usize,
}

impl Ends {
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

/// Each method reads one thing at `at`, and gives the place after it.
struct Reader<'a> {
    text: &'a [u8],
    ran_out: bool,
}

impl Reader<'_> {
    fn character(&mut self, at: usize, variants: [u8; 2], ends: &mut Ends) {
        let Some(first) = self.byte(at) else { return };
        if variants.contains(&first) {
            ends.add(at + 1);
        }
        let variants = variants.into_iter().take(if variants[0] == variants[1] { 1 } else { 2 });
        for wanted in variants.filter(|_| matches!(first, b'%' | b'\\' | b'&')) {
            let mut found = |end: Option<usize>| end.into_iter().for_each(|end| ends.add(end));
            match first {
                // Once or twice encoded.
                b'%' => {
                    found(self.hex(at + 1, wanted));
                    found(self.word(at + 1, b"25").and_then(|at| self.hex(at, wanted)));
                }
                // JSON has one backslash, and JSON inside a JSON string two or three.
                b'\\' => {
                    for after in (at + 1..).take(3) {
                        if !wanted.is_ascii_alphanumeric() {
                            found(self.word(after, &[wanted]));
                        }
                        found(self.word(after, b"u00").and_then(|at| self.hex(at, wanted)));
                        found(self.word(after, b"x").and_then(|at| self.hex(at, wanted)));
                        if self.byte(after) != Some(b'\\') {
                            break;
                        }
                    }
                }
                _ => found(self.entity(at + 1, wanted).and_then(|at| self.word(at, b";"))),
            }
        }
    }

    fn entity(&mut self, at: usize, wanted: u8) -> Option<usize> {
        let Some(number) = self.word(at, b"#") else {
            let names = [(b'&', "amp"), (b'<', "lt"), (b'>', "gt"), (b'"', "quot"), (b'\'', "apos")];
            return self.word(at, names.iter().find(|(byte, _)| *byte == wanted)?.1.as_bytes());
        };
        let digits = [b'0' + wanted / 100, b'0' + wanted / 10 % 10, b'0' + wanted % 10];
        (self.word(number, b"x").and_then(|at| self.hex(at, wanted)))
            .or_else(|| self.word(number, &digits))
            .or_else(|| self.word(number, digits.strip_prefix(b"0")?))
    }

    fn line_break(&mut self, at: usize) -> Option<usize> {
        let breaks: [&[u8]; 6] = [b"\n", b"\r\n", b"\\n", b"\\r\\n", b"%0A", b"%0D%0A"];
        self.byte(at).filter(|byte| matches!(byte, b'\n' | b'\r' | b'\\' | b'%'))?;
        breaks.into_iter().find_map(|line_break| self.word(at, line_break))
    }

    fn hex(&mut self, at: usize, byte: u8) -> Option<usize> {
        let digit = |nibble: u8| if nibble < 10 { b'0' + nibble } else { b'a' + nibble - 10 };
        self.word(at, &[digit(byte >> 4), digit(byte & 15)])
    }

    /// In any letter case.
    fn word(&mut self, at: usize, word: &[u8]) -> Option<usize> {
        word.iter().try_fold(at, |at, wanted| self.byte(at)?.eq_ignore_ascii_case(wanted).then_some(at + 1))
    }

    fn byte(&mut self, at: usize) -> Option<u8> {
        let byte = self.text.get(at).copied();
        self.ran_out |= byte.is_none();
        byte
    }
}
