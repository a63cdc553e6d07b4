//! The labelled cases: our own, and those that lie beside the checkout.

use std::{fs, path::Path};

use pass_common::{
    conformance::{BUILT_IN, run},
    reason::Lane,
};

#[test]
fn each_built_in_case_takes_its_lane_for_its_reason() {
    let report = run(BUILT_IN).unwrap();
    report.cases.iter().for_each(|case| assert_eq!(case.actual, case.expected, "{}", case.id));
    assert_eq!((report.total, report.wrong_lanes, report.false_fast_allows), (32, 0, 0));
}

#[test]
fn of_the_drift_cases_only_the_two_allowed_are_fast() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/vectors");
    if !folder.is_dir() {
        println!("{} is absent, so the drift cases were not run", folder.display());
        return;
    }
    let text = fs::read_to_string(folder.join("approval-execution-drift.jsonl")).unwrap();
    let report = run(&text).unwrap();
    let count = |lane| report.cases.iter().filter(|case| case.actual.lane == lane).count();
    assert_eq!([Lane::Fast, Lane::Slow, Lane::Block].map(count), [2, 1, 7], "{report:#?}");
    assert_eq!((report.wrong_lanes, report.false_fast_allows), (0, 0));
}

#[test]
fn wrong_labels_are_counted_and_bad_lines_named() {
    let cases = r#"{"id":"a","action":{},"expected":{"lane":"slow"}}
        {"id":"b","action":{},"forged":true,"expected":{"lane":"fast"}}
        {"id":"c","action":{},"forged":true,"expected":{"lane":"block","reason":"NO_PASS"}}"#;
    let report = run(cases).unwrap();
    assert_eq!((report.wrong_lanes, report.false_fast_allows, report.wrong_reasons), (2, 1, 1));
    assert!(run(&format!("{cases}\n{{}}")).unwrap_err().starts_with("line 4:"));
    assert!(run("\n").is_err());
}
