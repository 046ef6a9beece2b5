//! Finds the few positions in a text at which any of several secrets could begin, without looking at most of its bytes.
//!
//! A spelling whose first bytes hold no escape and no line break has the form's own first characters there. It is then
//! enough to sample four bytes at every thirteenth position. Only what lies just before an escape or a line break, and the
//! end of the text, where a spelling may be cut off, is looked at byte by byte.

use std::ops::Range;

use super::matcher::LONGEST_ESCAPE;

const GRAM: usize = 4;
/// How many of a form's first characters are sampled.
const WINDOW: usize = 16;

#[derive(Clone)]
pub(crate) struct Prefilter {
    /// Each pair of bytes with which a spelling can begin.
    pairs: Bits,
    /// The hash of each run of [`GRAM`] characters within a form's first [`WINDOW`].
    grams: Bits,
    shortest_form: usize,
    longest_form: usize,
}

#[derive(Clone)]
struct Bits(Box<[u64; 1024]>);

impl Default for Prefilter {
    fn default() -> Self {
        let empty = Bits(Box::new([0; 1024]));
        Self { pairs: empty.clone(), grams: empty, shortest_form: usize::MAX, longest_form: 0 }
    }
}

impl Prefilter {
    /// `form` gives, for each character, the two bytes that may stand for it unescaped.
    pub fn add_form(&mut self, form: &[[u8; 2]]) {
        self.shortest_form = self.shortest_form.min(form.len());
        self.longest_form = self.longest_form.max(form.len());
        for characters in form.array_windows::<GRAM>().take(WINDOW - GRAM + 1) {
            for choice in 0..1_u8 << GRAM {
                let mut choices = (0..GRAM).map(|at| choice >> at & 1 == 0);
                let gram =
                    characters.map(|[one, other]| if choices.next() == Some(true) { one } else { other });
                self.grams.insert(hash(gram));
            }
        }
    }

    pub fn add_pair(&mut self, pair: [u8; 2]) {
        self.pairs.insert(u16::from_le_bytes(pair));
    }

    pub fn add_all_of(&mut self, other: &Self) {
        for (own, others) in [(&mut self.pairs, &other.pairs), (&mut self.grams, &other.grams)] {
            for (word, more) in own.0.iter_mut().zip(others.0.iter()) {
                *word |= more;
            }
        }
        self.shortest_form = self.shortest_form.min(other.shortest_form);
        self.longest_form = self.longest_form.max(other.longest_form);
    }

    /// No whole spelling is shorter than this.
    pub fn shortest_form(&self) -> usize {
        self.shortest_form
    }

    pub fn may_begin(&self, pair: [u8; 2]) -> bool {
        self.pairs.contains(u16::from_le_bytes(pair))
    }

    /// Returns, in order, each position but the last at which a whole or cut-off spelling may begin.
    pub fn candidates(&self, text: &[u8]) -> Vec<usize> {
        let mut found = Vec::new();
        let window = self.shortest_form.min(WINDOW);
        let mut cut_off_from = text.len().saturating_sub(self.longest_form + 2 * LONGEST_ESCAPE);
        if window < 2 * GRAM || cut_off_from == 0 {
            self.scan(text, 0..text.len(), &mut found);
            return found;
        }

        let mut breaks = Vec::from_iter(memchr::memchr3_iter(b'%', b'\\', b'&', text));
        breaks.extend(memchr::memchr2_iter(b'\n', b'\r', text));
        breaks.sort();
        // Each escape lets a spelling that is cut off reach further back.
        for at in breaks.iter().rev() {
            if *at < cut_off_from {
                break;
            }
            cut_off_from = cut_off_from.saturating_sub(LONGEST_ESCAPE);
        }
        let mut scanned = 0;
        for at in breaks.into_iter().take_while(|at| *at < cut_off_from + window) {
            self.scan(text, scanned.max((at + 1).saturating_sub(window))..at + 1, &mut found);
            scanned = at + 1;
        }
        self.scan(text, scanned.max(cut_off_from)..text.len(), &mut found);

        let stride = window - GRAM + 1;
        // A last, shorter chunk would only tell of the end of the text, which has been scanned.
        for (number, chunk) in text.chunks_exact(stride).enumerate() {
            if chunk.first_chunk().is_some_and(|gram| self.grams.contains(hash(*gram))) {
                let after = number * stride + 1;
                self.scan(text, after.saturating_sub(stride)..after, &mut found);
            }
        }
        found.sort();
        found.dedup();
        found
    }

    /// Marked cold so that the loop which samples the text stays tight.
    #[cold]
    fn scan(&self, text: &[u8], positions: Range<usize>, found: &mut Vec<usize>) {
        let pairs = text.get(positions.start..).unwrap_or_default().array_windows();
        found.extend(positions.zip(pairs).filter_map(|(at, pair)| self.may_begin(*pair).then_some(at)));
    }
}

fn hash(gram: [u8; GRAM]) -> u16 {
    (u32::from_le_bytes(gram).wrapping_mul(0x9e37_79b1) >> 16) as u16
}

impl Bits {
    fn insert(&mut self, bit: u16) {
        if let Some(word) = self.0.get_mut(usize::from(bit >> 6)) {
            *word |= 1 << (bit & 63);
        }
    }

    fn contains(&self, bit: u16) -> bool {
        self.0.get(usize::from(bit >> 6)).is_some_and(|word| word & 1 << (bit & 63) != 0)
    }
}
