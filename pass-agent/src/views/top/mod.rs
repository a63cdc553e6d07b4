//! The live view. It follows the log's file, so the daemon sends it nothing and never waits for it.

mod controls;
mod link;
mod panels;
mod screen;
mod traffic;

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEventKind},
};

pub use self::panels::Board;
use self::{
    controls::{Controls, Wish},
    link::Link,
    traffic::Traffic,
};
use super::stream::Fold as _;
use crate::{config::Paths, log::Reader, sys};

const FRAME: Duration = Duration::from_millis(250);

/// What the panels hold now.
pub fn once(paths: &Paths, session: Option<String>) -> Result<Board> {
    let mut traffic = Traffic::default();
    Reader::open(&paths.log())?.last_segment().for_each(|line| traffic.feed(line))?;
    Ok(Board::new(&traffic, session.as_deref(), sys::now()))
}

pub fn run(paths: &Paths, session: Option<String>) -> Result<()> {
    let reader = Reader::open(&paths.log())?.last_segment();
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let result = watch(&mut terminal, reader, Link::start(paths.clone()), Controls::new(session));
    ratatui::restore();
    result
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut reader: Reader,
    mut link: Link,
    mut controls: Controls,
) -> Result<()> {
    let mut traffic = Traffic::default();
    loop {
        let is_behind = catch_up(&mut reader, &mut traffic)?;
        if let Some(answer) = link.take_answer() {
            controls.hear(answer);
        }
        let board = Board::new(&traffic, controls.session.as_deref(), sys::now());
        terminal.draw(|frame| screen::draw(frame, &board, &mut controls, link.status()))?;
        // One key for each frame, so that a key acts on what was on the screen.
        if event::poll(if is_behind { Duration::ZERO } else { FRAME })?
            && let Event::Key(key) = event::read()?
            && key.kind == KeyEventKind::Press
        {
            match controls.press(key, &board) {
                Some(Wish::Quit) => return Ok(()),
                Some(Wish::Order(order)) => link.send(order),
                None => {}
            }
        }
    }
}

/// Reads for one frame at most, and says whether more is waiting.
fn catch_up(reader: &mut Reader, traffic: &mut Traffic) -> Result<bool> {
    let started = Instant::now();
    reader.refresh()?;
    while let Some(line) = reader.next_line()? {
        traffic.feed(line)?;
        if started.elapsed() > FRAME {
            return Ok(true);
        }
    }
    Ok(false)
}
