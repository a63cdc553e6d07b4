use pass_common::{
    action::Action,
    decision::Now,
    reason::Reason,
    record::{CommitResult, Receipt, Record},
    review::{Decision, Item, Ruling},
    tool::ToolAction,
};
use proptest::{collection::vec, prelude::*, sample::select};
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};

use super::{link::Order, *};
use crate::log::sample::{self, Sample};

fn board(log: &Sample) -> Board {
    let mut traffic = Traffic::default();
    Reader::open(log.path()).unwrap().for_each(|line| traffic.feed(line)).unwrap();
    Board::new(&traffic, None, Now { wall: sample::at(2), boot_ns: 1 })
}

fn show(board: &Board, controls: &mut Controls, (width, height): (u16, u16)) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen::draw(frame, board, controls, None)).unwrap();
    terminal.backend().buffer().content.iter().map(|cell| cell.symbol()).collect()
}

fn review(log: &mut Sample, id: &str, note: &str) -> Item {
    let action = Action::Tool(
        ToolAction::parse(&serde_json::json!({"action": id, "note": note}).to_string()).unwrap(),
    );
    let item = Item {
        id: id.into(),
        session: log.session("job").1,
        action_hash: action.fingerprint(),
        action,
        reason: Reason::ReviewRequired,
        detail: note.chars().take(50).collect(),
        approvals_needed: 1,
        needs_verifier: false,
        expires_at: sample::at(100),
    };
    log.record(Record::Review(Box::new(item.clone())));
    item
}

#[test]
fn an_approval_is_for_the_action_that_was_shown_and_read_to_its_end() {
    let (mut log, mut controls) = (Sample::new(), Controls::new(None));
    let shown = review(&mut log, "rv_2", &"padding ".repeat(500));
    controls.press(KeyCode::Char('a').into(), &board(&log));
    review(&mut log, "rv_1", "first in the list from now on");
    let board = board(&log);
    let mut press = |code: KeyCode| {
        show(&board, &mut controls, (80, 24));
        controls.press(code.into(), &board)
    };
    assert_eq!([press(KeyCode::Char('y')), press(KeyCode::End)], [None, None]);
    let ruling =
        Ruling { review_id: shown.id, action_hash: shown.action_hash, decision: Decision::Once };
    assert_eq!(press(KeyCode::Char('y')), Some(Wish::Order(Order::Rule(ruling))));
}

#[test]
fn only_the_latest_rows_and_ended_sessions_are_kept() {
    let mut log = Sample::new();
    for index in 0..51 {
        log.receipt(
            "busy",
            sample::receipt("connect", &format!("{index}.test:443"), Reason::NoPass),
        );
    }
    for name in (0..500).map(|index| format!("job-{index}")) {
        log.receipt(&name, sample::receipt("connect", &format!("{name}.test:443"), Reason::NoPass));
        log.end(&name);
    }
    let mut traffic = Traffic::default();
    Reader::open(log.path()).unwrap().for_each(|line| traffic.feed(line)).unwrap();
    let busy = traffic.sessions.remove(&log.session("busy").1).unwrap();
    assert_eq!(busy.recent.iter().map(|list| list.len()).sum::<usize>(), 50);
    assert!((100..=200).contains(&traffic.sessions.len()), "{}", traffic.sessions.len());
    assert_eq!(board(&log).panels.iter().map(|panel| panel.rows.len()).max(), Some(200));
}

#[test]
fn a_spent_pass_is_consumed_and_an_observed_action_is_marked() {
    let mut log = Sample::new();
    let grant = Some(log.grant("job", Action::Net("a.test:443".parse().unwrap()), Some(2)));
    let connect = sample::receipt("connect", "a.test:443", Reason::Authorized);
    let tags = |log: &Sample| {
        board(log)
            .panels
            .map(|panel| panel.rows.into_iter().map(|row| row.tag).collect::<Vec<_>>().join(","))
    };
    log.receipt("job", Receipt { grant, ..connect.clone() });
    assert_eq!(tags(&log), ["1 left", "", "", "", "not signed", ""]);
    log.rotate();
    log.receipt("job", Receipt { grant, ..connect });
    log.now = sample::at(1);
    let denied = sample::receipt("connect", "b.test:443", Reason::NoPass);
    log.receipt(
        "job",
        Receipt { observed: true, commit_result: CommitResult::Committed, ..denied.clone() },
    );
    log.receipt("job", Receipt { count: 3, ..denied });
    log.close();
    assert_eq!(tags(&log), ["", "observed,×2", "", "2/2", "", "no pass ×3"]);
    assert_eq!(
        board(&log).rates.map(|rates| [rates[0], rates[1]]),
        [[0, 2], [0, 0], [3, 0], [1, 0]]
    );
}

proptest! {
    #![proptest_config(sample::seeded(24))]

    #[test]
    fn no_size_key_or_text_breaks_the_screen(
        text in "[a語\x1b\x07\n\u{9b}\u{202e}\u{301}]{0,90}",
        size in (1..130_u16, 1..45_u16),
        keys in vec(select(&b"1234566jjk\r\radrRs/?n"[..]), 12),
    ) {
        let (mut log, mut controls) = (Sample::new(), Controls::new(None));
        review(&mut log, "rv_1", &text);
        log.grant("job", Action::Write(format!("/{text}").parse().unwrap()), None);
        for reason in [Reason::Authorized, Reason::NoPass, Reason::StateDrift] {
            log.receipt("job", Receipt { detail: Some(text.clone()), ..sample::receipt("open", &text, reason) });
        }
        let board = board(&log);
        for key in keys {
            controls.press(if key == b'\r' { KeyCode::Enter } else { KeyCode::Char(key.into()) }.into(), &board);
            let screen = show(&board, &mut controls, size);
            prop_assert_eq!(&crate::text::for_terminal(&screen), &screen);
        }
    }
}
