//! A spreadsheet of several columns, of which one holds the hosts.

use lockkeeper_policy::Rule;

use crate::{Problem, rules::Findings};

const HOSTS: &str = "domain domains host hosts hostname hostnames fqdn url urls site sites website websites";
/// Leaving out a column with one of these in its heading could allow more than the sheet does.
const DECIDING: &str = "action active allow allowed approved block blocked decision denied deny enabled expires \
                        method methods path paths port ports state status";
/// Titles and empty rows may stand before the headings.
const HEADINGS_WITHIN: usize = 20;

type Row = (u64, Vec<String>);

/// The first cell of each title, and then each cell of the host column. `None` if this is no such sheet.
pub(super) fn host_column(lines: &[(u64, &str)], findings: &mut Findings) -> Option<Vec<(u64, String)>> {
    let (at, separator, headings) =
        lines.iter().take(HEADINGS_WITHIN).enumerate().find_map(|(at, (_, line))| {
            b",;\t".iter().find_map(|separator| Some((at, *separator, headings(line, *separator)?)))
        })?;
    let (before, [(number, _), body @ ..]) = lines.split_at(at) else { return None };
    let rows = rows(body, separator)?;
    let column = headings.iter().position(|heading| has_word(heading, HOSTS))?;
    let others = || {
        let cells = rows.iter().flat_map(|(_, cells)| cells.iter().enumerate());
        cells.filter(|(at, cell)| *at != column && !cell.is_empty())
    };
    // A title with a comma in it, above several hosts a line, looks much the same.
    let is_host = |cell: &str| cell.contains('.') && cell.parse::<Rule>().is_ok();
    if others().any(|(at, _)| at >= headings.len())
        || others().next().is_some() && others().all(|(_, cell)| is_host(cell))
    {
        return None;
    }

    let name = headings.get(column)?;
    for (_, other) in headings.iter().enumerate().filter(|(at, _)| *at != column) {
        let doubt = match other {
            _ if has_word(other, HOSTS) => {
                format!("both {name:?} and {other:?} may hold the hosts; delete one")
            }
            _ if has_word(other, DECIDING) => format!(
                "the column {other:?} may change what a row means; delete it and the rows that you do not want, \
                 and write a port as host:port"
            ),
            _ => continue,
        };
        findings.errors.push(Problem::on_line(*number, doubt));
    }
    let titles = before.iter().map(|(number, line)| (*number, (*line).to_owned()));
    let cells = rows.into_iter().filter_map(|(number, cells)| Some((number, cells.into_iter().nth(column)?)));
    Some(titles.chain([(*number, name.clone())]).chain(cells).collect())
}

fn headings(line: &str, separator: u8) -> Option<Vec<String>> {
    let (_, cells) = rows(&[(0, line)], separator)?.pop()?;
    let is_row = cells.iter().filter(|cell| !cell.is_empty()).count() > 1 && !line.starts_with(['#', '{']);
    (is_row && cells.iter().any(|cell| has_word(cell, HOSTS))).then_some(cells)
}

fn rows(lines: &[(u64, &str)], separator: u8) -> Option<Vec<Row>> {
    let (first, text) = (lines.first()?.0, Vec::from_iter(lines.iter().map(|(_, line)| *line)).join("\n"));
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    let row = |record: csv::StringRecord| {
        // The reader counts from before the empty lines that it skips.
        let place = record.position()?;
        let skipped =
            text.bytes().skip(place.byte() as usize).take_while(|byte| *byte == b'\n').count() as u64;
        Some((first + place.line() - 1 + skipped, record.iter().map(str::to_owned).collect()))
    };
    reader.from_reader(text.as_bytes()).records().map(|record| row(record.ok()?)).collect()
}

/// A heading is a word or two, such as `Domain name`.
fn has_word(heading: &str, known: &str) -> bool {
    let words: Vec<_> = heading.split([' ', '_', '-', '?', ':']).filter(|word| !word.is_empty()).collect();
    let is_known = |word: &&str| known.split_whitespace().any(|known| known.eq_ignore_ascii_case(word));
    words.len() <= 2 && !heading.contains('.') && words.iter().any(is_known)
}
