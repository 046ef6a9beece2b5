//! Reads the commits and tags with which a git pack begins (gitformat-pack(5)).
//!
//! git writes those before any tree or file, so the reading stops at the first other object. Each object is known by
//! the id that its bytes hash to, so a pack cannot pass one commit off as another.

use std::collections::HashMap;

use flate2::{Decompress, FlushDecompress, Status};
use lockkeeper_store::hex;
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// The most bytes that the objects may unpack to, all together.
const MOST_UNPACKED: usize = 4 << 20;
const MOST_OBJECTS: usize = 10_000;
const HEADER: usize = 12;

pub struct GitObject {
    /// `commit` or `tag`.
    pub kind: &'static str,
    pub bytes: Vec<u8>,
}

struct PackReader<'a> {
    pack: &'a [u8],
    rest: &'a [u8],
    hash: &'static Algorithm,
    room: usize,
    ids_by_offset: HashMap<usize, String>,
    objects: HashMap<String, GitObject>,
}

/// Returns the objects by id. `pack` may be cut short. `is_sha256` says which hash the repository's ids use.
pub fn leading_objects(pack: &[u8], is_sha256: bool) -> HashMap<String, GitObject> {
    let mut reader = PackReader {
        pack,
        rest: pack.get(HEADER..).unwrap_or_default(),
        hash: if is_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY },
        room: MOST_UNPACKED,
        ids_by_offset: HashMap::new(),
        objects: HashMap::new(),
    };
    let count = pack.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |count| u32::from_be_bytes(*count));
    for _ in 0..MOST_OBJECTS.min(count as usize) {
        if reader.read_object().is_none() {
            break;
        }
    }
    reader.objects
}

impl PackReader<'_> {
    fn read_object(&mut self) -> Option<()> {
        let offset = self.pack.len() - self.rest.len();
        let first = *self.rest.split_off_first()?;
        let high = if first & 0x80 == 0 { 0 } else { varint(&mut self.rest)? };
        let size = high.checked_mul(16)? | usize::from(first & 0x0f);
        let object = match first >> 4 & 7 {
            1 => GitObject { kind: "commit", bytes: self.inflate(size)? },
            4 => GitObject { kind: "tag", bytes: self.inflate(size)? },
            6 => {
                let base_at = offset.checked_sub(distance(&mut self.rest)?)?;
                self.read_delta(&self.ids_by_offset.get(&base_at)?.clone(), size)?
            }
            7 => {
                let base = hex(self.rest.split_off(..self.hash.output_len())?);
                self.read_delta(&base, size)?
            }
            _ => return None,
        };
        let mut hash = Context::new(self.hash);
        hash.update(format!("{} {}\0", object.kind, object.bytes.len()).as_bytes());
        hash.update(&object.bytes);
        let id = hex(hash.finish());
        self.ids_by_offset.insert(offset, id.clone());
        self.objects.insert(id, object);
        Some(())
    }

    fn inflate(&mut self, size: usize) -> Option<Vec<u8>> {
        self.room = self.room.checked_sub(size)?;
        let mut bytes = Vec::with_capacity(size + 1);
        let mut stream = Decompress::new(true);
        let status = stream.decompress_vec(self.rest, &mut bytes, FlushDecompress::Finish).ok()?;
        self.rest = self.rest.get(stream.total_in() as usize..)?;
        (status == Status::StreamEnd && bytes.len() == size).then_some(bytes)
    }

    fn read_delta(&mut self, base: &str, size: usize) -> Option<GitObject> {
        let delta = self.inflate(size)?;
        let mut delta = &delta[..];
        let base = self.objects.get(base)?;
        let _base_size = varint(&mut delta)?;
        let size = varint(&mut delta)?;
        self.room = self.room.checked_sub(size)?;
        let mut bytes = Vec::with_capacity(size);
        while let Some(&instruction) = delta.split_off_first() {
            let piece = if instruction & 0x80 == 0 {
                delta.split_off(..usize::from(instruction))?
            } else {
                let from = sparse_number(&mut delta, instruction & 0x0f)?;
                let length =
                    Some(sparse_number(&mut delta, instruction >> 4 & 7)?).filter(|length| *length > 0);
                base.bytes.get(from..)?.get(..length.unwrap_or(0x10000))?
            };
            bytes.extend_from_slice(Some(piece).filter(|piece| bytes.len() + piece.len() <= size)?);
        }
        (bytes.len() == size).then_some(GitObject { kind: base.kind, bytes })
    }
}

/// Reads a number of seven bits a byte, with the least significant first.
fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(number);
        }
    }
    None
}

/// Reads how far back a delta's base lies. Here the most significant bits come first, and each further byte adds one.
fn distance(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for _ in 0..4 {
        let byte = *bytes.split_off_first()?;
        number = number << 7 | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number += 1;
    }
    None
}

/// Reads a number of which only the bytes that `present` has bits for are written.
fn sparse_number(bytes: &mut &[u8], present: u8) -> Option<usize> {
    let mut places = (0..4).filter(|place| present >> place & 1 == 1);
    places.try_fold(0, |number, place| Some(number | usize::from(*bytes.split_off_first()?) << (8 * place)))
}
