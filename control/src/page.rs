//! Lists, a page at a time.

use lockkeeper_store::Window;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Error, Result};

#[derive(Debug, Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or null after the last.
    pub next: Option<String>,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// From 1 to 1000; 100 if omitted.
    pub limit: Option<u32>,
    /// The `next` of the page before.
    pub cursor: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> Result<usize> {
        match self.limit.unwrap_or(100) {
            limit @ 1..=1000 => Ok(limit as usize),
            _ => Err(Error::in_field("limit", "write a number from 1 to 1000")),
        }
    }

    /// One row more than the page holds, to learn whether another page follows.
    pub(crate) fn window(&self) -> Result<Window<'_>> {
        Ok(Window { after: self.cursor.as_deref(), limit: self.limit()? as u32 + 1 })
    }

    pub(crate) fn page<T>(
        &self,
        rows: impl IntoIterator<Item = T>,
        cursor: impl Fn(&T) -> String,
    ) -> Result<Page<T>> {
        let mut rows = rows.into_iter();
        let items: Vec<T> = rows.by_ref().take(self.limit()?).collect();
        Ok(Page { next: rows.next().and(items.last()).map(cursor), items })
    }

    /// Pages a list that was read whole, in the order of its cursors.
    pub(crate) fn page_of_all<T>(&self, mut rows: Vec<T>, cursor: impl Fn(&T) -> String) -> Result<Page<T>> {
        rows.sort_by_cached_key(&cursor);
        let is_later = |row: &T| self.cursor.as_ref().is_none_or(|after| cursor(row) > *after);
        self.page(rows.into_iter().filter(is_later), &cursor)
    }
}
