//! Hosts, paths and the names of assets. Each input is a scope and things that it may cover.

use std::path::Path;

use hickory_proto::rr::{Name, RecordType};
use pass_common::{
    dns::DnsQuery,
    host::{Host, Pattern},
    mandate::Names,
    path::PathScope,
    spelling::{List, fold, fold_apart, is_hidden},
};

use super::Target;
use crate::check::{lines, seeds, spelled};

pub const HOST: Target = Target {
    name: "host",
    share: 2,
    run: host,
    seeds: || {
        seeds([
            "*\n*.Example.com.\nbücher.example.com",
            "10.0.0.0/8\n::ffff:10.1.0.0/112\n10.1.2.3",
            "::/0\n2001:db8::/32\n2001:db8::1",
            "txt _a.xn--bcher-kva.test",
        ])
    },
};

pub const PATH: Target =
    Target { name: "path", share: 1, run: path, seeds: || seeds(["/a/\n/a/./b*\n/a//bc/d"]) };

pub const FOLD: Target = Target {
    name: "fold",
    share: 2,
    run: folded,
    seeds: || seeds(["order/*\norder/1", "Ｒefund\n refund\u{200b}", "Σé*\nΣéß"]),
};

fn host(input: &[u8]) -> Option<()> {
    if let Some(query) = spelled::<DnsQuery>(str::from_utf8(input).ok()?) {
        assert_eq!(query.record_type.parse::<RecordType>().unwrap().to_string(), query.record_type);
        let name = Name::from_labels(query.name.split('.').map(str::as_bytes)).unwrap();
        assert_eq!(name.iter().count(), query.name.split('.').count());
    }
    let read = |text: &str| {
        let host: Host = text.parse().ok()?;
        assert_eq!(host.to_string().trim_matches(['[', ']']).parse().as_ref(), Ok(&host));
        assert!(host.covers(&host));
        Some(host)
    };
    let [wide, middle, narrow] = lines(input)?.map(read);
    let (wide, middle, narrow) = (wide?, middle?, narrow?);
    assert!(wide.covers(&narrow) || !(wide.covers(&middle) && middle.covers(&narrow)));
    // The kernel goes by this list, and the daemon by `covers`.
    let (Host::Pattern(pattern), Host::Pattern(name)) = (&middle, &narrow) else { return None };
    let is_listed = Pattern::covering(name.as_str()).any(|listed| listed == *pattern);
    assert_eq!(middle.covers(&narrow), is_listed);
    Some(())
}

fn path(input: &[u8]) -> Option<()> {
    let [wide, middle, narrow] = lines(input)?.map(spelled::<PathScope>);
    let (wide, middle, narrow) = (wide?, middle?, narrow?);
    let covers = |wide: &PathScope, narrow: &PathScope| wide.covers(narrow.as_str());
    assert!(covers(&wide, &wide));
    // A directory may have a * in its name, which a prefix's own is not.
    if !wide.as_str().trim_end_matches('*').contains('*') {
        assert!(covers(&wide, &narrow) || !(covers(&wide, &middle) && covers(&middle, &narrow)));
    }
    if wide.prefix().is_none() {
        assert_eq!(covers(&wide, &narrow), Path::new(narrow.as_str()).starts_with(wide.as_str()));
    }
    Some(())
}

fn folded(input: &[u8]) -> Option<()> {
    let [rule, name] = lines(input)?;
    assert_eq!(fold(&fold(name)), fold(name));
    assert_eq!(fold(&name.replace(is_hidden, "")), fold(name));
    // Marks are put in order, so only a start that ends in none is sure to stay one.
    assert!(fold_apart(&format!("{rule}e{name}")).starts_with(&fold_apart(&format!("{rule}e"))));
    let names = Names::from(List(vec![rule.to_owned()]));
    assert!(names.may_contain(name) || !names.contains(name), "allowed, and not caught");
    Some(())
}
