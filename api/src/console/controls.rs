//! A form's controls. Each has a label, holds what was typed, and shows what is wrong with it.

use jiff::Timestamp;
use maud::{Markup, html};

use super::{
    form::{Form, SECRET},
    show::{sentence, untrusted},
};

impl Form {
    pub fn input(&self, name: &str, label: &str, hint: &str) -> Markup {
        let (kind, memory) =
            if name.starts_with(SECRET) { ("password", "new-password") } else { ("text", "off") };
        let control = html! {
            input id=(name) name=(name) type=(kind) value=(self.shown(name)) autocomplete=(memory) spellcheck="false"
                autocapitalize="none" aria-describedby={ (name) "-about" } aria-invalid=[self.invalid(name)];
        };
        self.labelled(name, label, hint, control)
    }

    pub fn textarea(&self, name: &str, label: &str, hint: &str, rows: usize) -> Markup {
        let control = html! {
            // A browser drops the first line break, which would otherwise be one of the text's own.
            textarea id=(name) name=(name) rows=(rows) wrap="off" autocomplete=[name.starts_with(SECRET).then_some("off")]
                spellcheck="false" autocapitalize="none" aria-describedby={ (name) "-about" }
                aria-invalid=[self.invalid(name)] { "\n" (self.shown(name)) }
        };
        self.labelled(name, label, hint, control)
    }

    /// Each choice is a value and its words.
    pub fn select(&self, name: &str, label: &str, hint: &str, choices: &[(&str, &str)]) -> Markup {
        let control = html! {
            select id=(name) name=(name) aria-describedby={ (name) "-about" } aria-invalid=[self.invalid(name)] {
                (options(choices, self.text(name)))
            }
        };
        self.labelled(name, label, hint, control)
    }

    /// `kind` is `radio` or `checkbox`.
    pub fn tick(&self, kind: &str, name: &str, value: &str, label: &str, hint: &str) -> Markup {
        html! {
            label.tick {
                input type=(kind) name=(name) value=(value) checked[self.all(name).any(|given| given == value)];
                span { strong { (label) } @if !hint.is_empty() { span.hint { (hint) } } }
            }
        }
    }

    pub fn hidden(&self, name: &str) -> Markup {
        html! { input type="hidden" name=(name) value=(self.shown(name)); }
    }

    /// A form that is one button.
    pub fn button(&self, action: &str, label: &str) -> Markup {
        self.post(action, html! { button { (label) } })
    }

    /// A button that says what it will do, and then asks again.
    pub fn dangerous(&self, action: &str, label: &str, consequence: &str) -> Markup {
        html! {
            details.confirm {
                summary.button { (label) "…" }
                (self.post(action, html! { p { (untrusted(consequence)) } button.danger { (label) } }))
            }
        }
    }

    fn labelled(&self, name: &str, label: &str, hint: &str, control: Markup) -> Markup {
        html! {
            div.field {
                label for=(name) { (label) }
                (control)
                div id={ (name) "-about" } {
                    @for mistake in self.mistakes_in(name).filter(|mistake| mistake.line.is_none()) {
                        p.wrong { (untrusted(&sentence(&mistake.message))) }
                    }
                    @if !hint.is_empty() { p.hint { (hint) } }
                }
            }
        }
    }

    fn shown(&self, name: &str) -> &str {
        if name.starts_with(SECRET) { "" } else { self.text(name) }
    }

    fn invalid(&self, name: &str) -> Option<&'static str> {
        self.mistakes_in(name).next().map(|_| "true")
    }
}

/// For [`Form::check_fresh`].
pub(super) fn seen(updated_at: Timestamp) -> Markup {
    html! { input type="hidden" name="seen" value=(updated_at); }
}

pub(super) fn options(choices: &[(&str, &str)], chosen: &str) -> Markup {
    html! { @for (value, words) in choices { option value=(value) selected[*value == chosen] { (words) } } }
}
