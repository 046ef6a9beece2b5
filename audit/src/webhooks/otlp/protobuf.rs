//! Writes the wire format of Protocol Buffers.

/// A message, to which each method adds the field with the given number.
#[derive(Default)]
pub(super) struct Message(Vec<u8>);

impl Message {
    pub fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    pub fn fixed64(self, field: u64, value: u64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    /// Adds text, bytes or an inner message.
    pub fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(value.as_ref().len() as u64).raw(value.as_ref())
    }

    pub fn fixed32(self, field: u64, value: u32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.0
    }
}
