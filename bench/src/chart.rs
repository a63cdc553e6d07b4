//! The README's chart: a panel of bars for each table that was chosen for it.

use std::{fmt::Write as _, fs, path::Path, sync::Mutex};

use anyhow::Result;

use crate::table::{BASELINE, OURS};

pub struct Panel {
    pub title: String,
    pub more_is_better: bool,
    /// The name, the length and the figure of each.
    pub bars: Vec<(String, f64, String)>,
}

pub static PANELS: Mutex<Vec<Panel>> = Mutex::new(Vec::new());

const COLUMN: usize = 440;
const LINE: usize = 20;
const NAMES: usize = 160;
const LONGEST: f64 = 185.0;

pub fn draw(path: &Path) -> Result<()> {
    let (panels, mut shapes, mut top) =
        (PANELS.lock().expect("no measure has panicked"), String::new(), 8);
    for pair in panels.chunks(2) {
        for (Panel { title, more_is_better, bars }, left) in pair.iter().zip([12, 12 + COLUMN]) {
            let better = if *more_is_better { "more" } else { "less" };
            let longest =
                bars.iter().map(|(_, length, _)| *length).fold(f64::MIN_POSITIVE, f64::max);
            writeln!(
                shapes,
                r##"<text x="{left}" y="{}"><tspan font-weight="bold">{title}</tspan><tspan fill="#666"> ({better} is better)</tspan></text>"##,
                top + LINE
            )?;
            for ((name, length, figure), line) in bars.iter().zip(2..) {
                let (x, y, width) = (left + NAMES, top + line * LINE, LONGEST * length / longest);
                let fill = match &**name {
                    OURS => "#0b6bcb",
                    BASELINE => "#d0d4d9",
                    _ => "#8a929b",
                };
                writeln!(
                    shapes,
                    r#"<text x="{left}" y="{y}">{name}</text><rect x="{x}" y="{}" width="{width:.1}" height="14" fill="{fill}"/><text x="{:.1}" y="{y}">{figure}</text>"#,
                    y - 12,
                    x as f64 + width + 6.0
                )?;
            }
        }
        top += (pair.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) + 2) * LINE;
    }
    let (width, style) = (2 * COLUMN + 12, r#"font-family="sans-serif" font-size="13""#);
    let opening = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" {style}>"#
    );
    Ok(fs::write(
        path,
        format!(
            "{opening}\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{shapes}</svg>\n"
        ),
    )?)
}
