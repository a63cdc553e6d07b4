//! Drawing. Every text from the log goes through [`fit`], [`cut`] or [`wrap`], which escape it.

use indicatif::HumanCount;
use pass_common::record::Mode;
use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::{Color, Style, Stylize as _},
    text::{Line, Span},
    widgets::{Block, BorderType, Clear, Padding, Paragraph, RenderDirection, Sparkline, Wrap},
};

use super::{
    controls::{Controls, Dialog},
    panels::{Board, Panel, Row},
};
use crate::{
    log::ShownLane,
    protocol::Status,
    text::for_terminal,
    views::words::{self, NOT_ENFORCING, counted},
};

const KEYS: [(&str, &str); 8] = [
    ("Tab", "panel"),
    ("Enter", "open"),
    ("a", "approve"),
    ("d", "deny"),
    ("r", "revoke"),
    ("/", "session"),
    ("?", "keys"),
    ("q", "quit"),
];
/// The figure beside a graph is the mean of this many seconds.
const RATE_WINDOW: usize = 5;

pub fn draw(frame: &mut Frame, board: &Board, controls: &mut Controls, status: Option<&Status>) {
    let area = frame.area();
    if area.width < 60 || area.height < 16 {
        let advice = "top needs 60 columns and 16 rows. Enlarge the window, or quit with q.";
        return frame.render_widget(Paragraph::new(advice).wrap(Wrap { trim: true }), area);
    }
    let graphs = Length((area.height / 14).clamp(1, 4));
    let [heading, rates, body, detail, keys] =
        Layout::vertical([Length(1), graphs, Fill(1), Length(1), Length(1)]).areas(area);
    frame.render_widget(title(board, controls, status), heading);
    draw_rates(frame, rates, board);
    let selected = controls.selected(board);
    let bands = Layout::vertical([Fill(1); 3]).areas::<3>(body);
    let places =
        bands.into_iter().flat_map(|band| Layout::horizontal([Fill(1); 2]).areas::<2>(band));
    for ((index, panel), place) in board.panels.iter().enumerate().zip(places) {
        let focus = (index == controls.panel).then(|| selected.map_or(0, |(row, _)| row));
        draw_panel(frame, place, index + 1, panel, focus);
    }
    let width = usize::from(area.width) - 1;
    let line = match (&controls.typing, &controls.message, selected) {
        (Some(name), ..) => {
            format!(" Session, or nothing for all: {}_", fit(name, width / 2)).bold()
        }
        (_, Some(message), _) => format!(" {}", cut(message, width)).bold(),
        (.., Some((_, row))) if controls.dialog.is_none() => {
            format!(" {}", cut(&row.line, width)).into()
        }
        _ => Span::default(),
    };
    frame.render_widget(line, detail);
    match &mut controls.dialog {
        Some(dialog) => draw_dialog(frame, body, dialog),
        None => frame.render_widget(hints(KEYS.map(|(key, label)| (key.to_owned(), label))), keys),
    }
}

fn colour(lane: ShownLane) -> Color {
    [Color::Green, Color::Yellow, Color::Red, Color::Magenta][lane as usize]
}

fn title(board: &Board, controls: &Controls, status: Option<&Status>) -> Line<'static> {
    let state = match status {
        None => "the daemon does not answer".red(),
        Some(status) if !status.log_has_room => "the log's disk is full".red(),
        Some(status)
            if !status.enforcing || board.observing > 0 && board.observing == board.sessions =>
        {
            NOT_ENFORCING.magenta()
        }
        Some(status) if status.mode == Mode::NetworkOnly => "enforcing network only".green(),
        Some(status) if status.mode == Mode::Landlock => "enforcing with Landlock".green(),
        Some(_) => "enforcing".green(),
    };
    let says_so = state.content == NOT_ENFORCING;
    let shown = match &controls.session {
        Some(name) => format!("only {}", fit(name, 16)).cyan(),
        None => counted(board.sessions as u64, "session").into(),
    };
    let mut line = Line::from(vec![" pass-agent  ".bold(), state.bold(), "  ".into(), shown]);
    line.extend(
        (board.observing > 0 && !says_so)
            .then(|| format!("  {} {NOT_ENFORCING}", board.observing).magenta().bold()),
    );
    line
}

fn draw_rates(frame: &mut Frame, area: Rect, board: &Board) {
    let is_shown = |lane: &ShownLane| {
        *lane != ShownLane::Observed || board.rates[*lane as usize].iter().any(|rate| *rate > 0)
    };
    let lanes: Vec<_> = ShownLane::ALL.into_iter().filter(is_shown).collect();
    let places = Layout::horizontal(lanes.iter().map(|_| Fill(1)))
        .spacing(2)
        .horizontal_margin(1)
        .split(area);
    for (lane, place) in lanes.into_iter().zip(places.iter()) {
        let rates = &board.rates[lane as usize];
        let rate = match rates[..RATE_WINDOW].iter().sum::<u64>() as f64 / RATE_WINDOW as f64 {
            rate @ 10_000.0.. => format!("{:.0}k/s", rate / 1000.0),
            rate @ (0.0 | 10.0..) => format!("{rate:.0}/s"),
            rate => format!("{rate:.1}/s"),
        };
        let [label, graph] =
            Layout::horizontal([Length(lane.word().len() as u16 + 8), Fill(1)]).areas(*place);
        let label = Rect { y: label.bottom() - 1, height: 1, ..label };
        frame.render_widget(
            Line::from(vec![lane.word().fg(colour(lane)), format!(" {rate:>6}").into()]),
            label,
        );
        // In eighths of a cell, so that one event beside thousands still shows, on a base line.
        let (shown, steps) =
            (&rates[..rates.len().min(graph.width.into())], u64::from(graph.height) * 8);
        let peak = shown.iter().copied().max().unwrap_or(0).max(1);
        let bars: Vec<_> =
            shown.iter().map(|rate| 1 + (rate * (steps - 1)).div_ceil(peak)).collect();
        let line =
            Sparkline::default().data(&bars).max(steps).direction(RenderDirection::RightToLeft);
        frame.render_widget(line.fg(colour(lane)), graph);
    }
}

/// `focus` is the row under the cursor, if the cursor is in this panel.
fn draw_panel(frame: &mut Frame, area: Rect, number: usize, panel: &Panel, focus: Option<usize>) {
    let (height, width) = (usize::from(area.height) - 2, usize::from(area.width) - 2);
    let first = (focus.unwrap_or(0) + 1).saturating_sub(height);
    let below = panel.rows.len().saturating_sub(first + height);
    let border = if focus.is_some() { Style::new().cyan() } else { Style::new().dark_gray() };
    let padded = |text: &str| if text.is_empty() { String::new() } else { format!(" {text} ") };
    let more = if below > 0 { format!("{} more", HumanCount(below as u64)) } else { String::new() };
    let block = Block::bordered()
        .border_type(if focus.is_some() { BorderType::Thick } else { BorderType::Rounded })
        .border_style(border)
        .title(Line::from(vec![
            format!(" {number} ").cyan(),
            format!("{} ", panel.title).fg(Color::Reset).bold(),
        ]))
        .title(Line::from(padded(&panel.summary).fg(Color::Reset)).right_aligned())
        .title_bottom(Line::from(padded(&more)).right_aligned());

    let rows = &panel.rows[first..panel.rows.len() - below];
    let name_width =
        rows.iter().map(|row| row.label.chars().count()).max().unwrap_or(0).min(width / 5);
    let lines = (first..).zip(rows).map(|(index, row)| {
        let line = row_line(row, name_width, width);
        if focus == Some(index) { Line::from(line.to_string()).reversed() } else { line }
    });
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(block), area);
}

fn row_line(row: &Row, name_width: usize, width: usize) -> Line<'static> {
    let tag = if row.tag.is_empty() {
        String::new()
    } else {
        format!(" {}", cut(&row.tag, width * 2 / 5))
    };
    let room = width.saturating_sub(name_width + 1 + Span::raw(&tag).width());
    let what = fit(&row.what, room);
    let gap = " ".repeat(room - Span::raw(&what).width());
    let tone = row.tone.map_or(Style::new().dim(), |lane| Style::new().fg(colour(lane)));
    let what =
        if row.tone == Some(ShownLane::Observed) { Span::styled(what, tone) } else { what.into() };
    let name = format!("{:name_width$} ", fit(&row.label, name_width));
    Line::from(vec![name.cyan(), what, gap.into(), Span::styled(tag, tone)])
}

fn draw_dialog(frame: &mut Frame, body: Rect, dialog: &mut Dialog) {
    let width = (body.width - 4).min(100);
    let label_width =
        dialog.facts.iter().map(|(label, _)| label.chars().count() + 2).max().unwrap_or(0);
    let mut lines = Vec::new();
    for (label, value) in &dialog.facts {
        let labels = [label.as_str()].into_iter().chain(std::iter::repeat(""));
        let parts = labels.zip(wrap(value, usize::from(width) - 4 - label_width));
        lines.extend(parts.map(|(label, part)| {
            Line::from(vec![format!("{label:label_width$}").cyan(), part.into()])
        }));
    }
    let height = lines.len().min(usize::from(body.height) - 4);
    dialog.scroll = dialog.scroll.min(lines.len() - height);
    let is_at_end = dialog.scroll + height == lines.len();
    dialog.is_read |= is_at_end && dialog.lacks_preview.is_none();

    let choices = dialog.choices.iter().map(|(key, label, _)| (key.to_string(), *label));
    let leave = ("Esc".into(), if dialog.choices.is_empty() { "close" } else { "cancel" });
    let block = Block::bordered()
        .border_type(BorderType::Double)
        .padding(Padding::uniform(1))
        .title(format!(" {} ", fit(&dialog.title, 50)).bold())
        .title_bottom(hints(
            choices.chain([leave]).chain((!is_at_end).then(|| ("↓".into(), "more"))),
        ));
    let area = body.centered(Length(width), Length(height as u16 + 4));
    let shown: Vec<_> = lines.drain(dialog.scroll..dialog.scroll + height).collect();
    frame.buffer_mut().set_style(body, Style::reset().dark_gray());
    frame.render_widget(Clear, area);
    frame.render_widget(Paragraph::new(shown).block(block), area);
}

fn hints(keys: impl IntoIterator<Item = (String, &'static str)>) -> Line<'static> {
    keys.into_iter()
        .flat_map(|(key, label)| [format!(" {key}").cyan().bold(), format!(" {label} ").into()])
        .collect()
}

/// Escaped, and at most `width` cells wide.
fn fit(text: &str, width: usize) -> String {
    let text = for_terminal(&words::clip(text, 2 * width + 1)).into_owned();
    let mut shorter = (0..=width).rev().map(|len| words::clip(&text, len));
    shorter.find(|text| Span::raw(&**text).width() <= width).unwrap_or_default().into()
}

/// Like [`fit`], for a text whose start says the most.
fn cut(text: &str, width: usize) -> String {
    let mut lines = wrap(text, width - 1).into_iter();
    lines.next().unwrap_or_default() + if lines.len() > 0 { "…" } else { "" }
}

/// Escaped, and whole, in lines of at most `width` cells.
fn wrap(text: &str, width: usize) -> Vec<String> {
    let (mut lines, mut room) = (Vec::new(), 0);
    for letter in for_terminal(text).chars() {
        let cells = Span::raw(&*letter.encode_utf8(&mut [0; 4])).width();
        if cells > room || lines.is_empty() {
            lines.push(String::new());
            room = width;
        }
        lines.last_mut().expect("one was just pushed").push(letter);
        room = room.saturating_sub(cells);
    }
    lines
}
