//! Formats a query result as aligned columns for a terminal.

use std::io::{self, Read, Write};

use comfy_table::{CellAlignment, ContentLineStyle, LineStyle, Table, TableStyle};

use crate::text::{Escaped, format_count};

const MAX_ROW_COUNT: usize = 1000;
const MAX_CELL_CHARS: usize = 80;
/// No borders, a space between columns, and a rule below the header.
const TABLE_STYLE: TableStyle = TableStyle::new()
    .header_lines(ContentLineStyle::none().junction(' '))
    .header_separator(LineStyle::none().fill('-').junction(' '))
    .content_lines(ContentLineStyle::none().junction(' '));

/// Writes the first [`MAX_ROW_COUNT`] rows of `csv`, which has a header and `row_count` rows.
pub(super) fn write_table(csv: impl Read, row_count: u64, output: &mut impl Write) -> io::Result<()> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(csv);
    let mut records =
        reader.byte_records().map(|record| io::Result::Ok(record?.iter().map(format_cell).collect::<Vec<_>>()));
    let Some(header) = records.next().transpose()? else { return Ok(()) };
    let rows: Vec<_> = records.take(MAX_ROW_COUNT).collect::<io::Result<_>>()?;

    let mut table = Table::new();
    table.load_style(TABLE_STYLE).set_header(header).add_rows(&rows);
    for (column_index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 0));
        let mut values = rows.iter().filter_map(|row| row.get(column_index)).filter(|cell| !cell.is_empty());
        if values.all(|cell| cell.parse::<f64>().is_ok()) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    writeln!(output, "{}", table.trim_fmt())?;

    let omitted_count = row_count.saturating_sub(rows.len() as u64);
    if omitted_count > 0 {
        let omitted_rows = format_count(omitted_count, "more row");
        writeln!(output, "... and {omitted_rows}: pass --output, or pipe the result, for all rows")?;
    }
    Ok(())
}

fn format_cell(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    match text.char_indices().nth(MAX_CELL_CHARS) {
        Some((end, _)) => format!("{}...", Escaped(&text[..end])),
        None => Escaped(text).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_aligned_and_control_characters_are_escaped() {
        let mut output = Vec::new();
        write_table("city,n\n東京,5\n\"a\n\u{1b}[2J\",120\n,\n".as_bytes(), 4, &mut output).unwrap();
        let expected_lines = [
            "city           n",
            "------------ ---",
            "東京           5",
            r"a\n\u{1b}[2J 120",
            "",
            "... and 1 more row: pass --output, or pipe the result, for all rows",
        ];
        assert_eq!(String::from_utf8(output).unwrap().lines().collect::<Vec<_>>(), expected_lines);
    }
}
