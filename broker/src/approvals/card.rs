//! Builds the card that a person is shown before they approve a call. A card is all plain text, and invisible
//! characters in it are made visible.

use std::fmt::{Display, Write};

use icu_properties::{CodePointSetData, props::DefaultIgnorableCodePoint};
use jiff::Timestamp;
use lockkeeper_policy::Effect;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::FileInfo;

const HIDDEN: &str = "It holds invisible or direction-changing characters. Each is shown as ⟦U+…⟧.";
const PADDED: &str = "Some of the text follows a long blank stretch. Read to its end.";

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Card {
    pub title: String,
    pub effect: Effect,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
    pub fields: Vec<Field>,
    /// Each can be read at `/v1/approvals/{id}/attachments/{handle}`.
    pub attachments: Vec<FileInfo>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Field {
    pub label: String,
    pub kind: FieldKind,
    pub value: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FieldKind {
    Text,
    /// The only kind that has line breaks.
    LongText,
    /// Parted by commas.
    Addresses,
    Time,
}

impl Card {
    /// Starts a card. The caller sets its effect and expiry once they are known.
    pub(crate) fn new(title: &str) -> Self {
        let (fields, attachments, warnings) = Default::default();
        Self {
            title: title.to_owned(),
            effect: Effect::Read,
            expires_at: Timestamp::UNIX_EPOCH,
            fields,
            attachments,
            warnings,
        }
    }

    pub(crate) fn text(self, label: &str, value: &str) -> Self {
        self.field(label, FieldKind::Text, value)
    }

    pub(crate) fn long_text(self, label: &str, value: &str) -> Self {
        self.field(label, FieldKind::LongText, value)
    }

    pub(crate) fn time(self, label: &str, value: &str) -> Self {
        self.field(label, FieldKind::Time, value)
    }

    pub(crate) fn addresses(self, label: &str, all: impl IntoIterator<Item: Display>) -> Self {
        self.field(
            label,
            FieldKind::Addresses,
            &all.into_iter().map(|one| one.to_string()).collect::<Vec<_>>().join(", "),
        )
    }

    /// Adds a field for each argument, or one field for all of them if there are too many or a name is too
    /// long. A value that is not plain text is shown as JSON.
    pub(crate) fn arguments(self, arguments: &Value) -> Self {
        let is_few = |all: &&serde_json::Map<_, _>| {
            all.len() <= 50 && all.keys().all(|name: &String| name.len() <= 100)
        };
        let Some(all) = arguments.as_object().filter(is_few) else {
            return self.long_text("Arguments", &arguments.to_string());
        };
        all.iter().fold(self, |card, (name, value)| {
            let text = value.as_str().filter(|text| !text.is_empty());
            card.argument(name, &text.map_or_else(|| value.to_string(), str::to_owned))
        })
    }

    /// Adds a field whose label, like its value, comes from outside.
    pub(crate) fn argument(mut self, label: &str, value: &str) -> Self {
        let label = self.show(label, false);
        self.field(&label, if value.contains('\n') { FieldKind::LongText } else { FieldKind::Text }, value)
    }

    pub(crate) fn attaching(mut self, files: &[FileInfo]) -> Self {
        self.attachments = files
            .iter()
            .map(|file| FileInfo { name: self.show(&file.name, false), ..file.clone() })
            .collect();
        self
    }

    pub(crate) fn warn_if(mut self, applies: bool, warning: &str) -> Self {
        if applies {
            let warning = self.show(warning, false);
            self.warn(&warning);
        }
        self
    }

    /// Adds a field, unless the value is empty.
    fn field(mut self, label: &str, kind: FieldKind, value: &str) -> Self {
        if !value.is_empty() {
            let value = self.show(value, kind == FieldKind::LongText);
            self.fields.push(Field { label: label.to_owned(), kind, value });
        }
        self
    }

    fn show(&mut self, text: &str, has_lines: bool) -> String {
        let mut shown = String::with_capacity(text.len());
        let mut blank = 0;
        for c in text.chars() {
            if is_unseen(c) && !(has_lines && matches!(c, '\n' | '\t')) {
                write!(shown, "⟦U+{:04X}⟧", u32::from(c)).ok();
                self.warn(HIDDEN);
                continue;
            }
            shown.push(c);
            // `blank` is the rough width in columns of the current run of white space. A line break counts as twenty.
            blank = match c {
                '\n' => blank + 20,
                '\t' => blank + 8,
                ' ' => blank + 1,
                _ if blank >= 200 => {
                    self.warn(PADDED);
                    0
                }
                _ => 0,
            };
        }
        shown
    }

    fn warn(&mut self, warning: &str) {
        if self.warnings.iter().all(|given| given != warning) {
            self.warnings.push(warning.to_owned());
        }
    }
}

/// Returns the text as one line, with each invisible character written as its code point.
pub fn visible(text: &str) -> String {
    Card::new("").show(text, false)
}

/// Whether a reader would not notice the character, or would take it for a plain space.
pub(crate) fn is_unseen(c: char) -> bool {
    match c {
        ' '..='~' => false,
        // Blank braille, the annotation marks and the object mark, and private use.
        '\u{2800}' | '\u{fff9}'..='\u{fffc}' | '\u{e000}'..='\u{f8ff}' | '\u{f0000}'.. => true,
        _ => c.is_control() || c.is_whitespace() || is_ignorable(c),
    }
}

/// Whether the character is default-ignorable: a zero-width or direction character, a variation selector, a
/// filler or a tag.
pub(crate) fn is_ignorable(c: char) -> bool {
    CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
}
