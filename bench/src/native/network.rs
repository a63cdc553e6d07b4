//! Connections, transfers and lookups, by address and by name.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{
    Bench,
    client::{self, Work},
    peers::{self, SANDLOCK, SQUID, Squid},
    server::{self, GRANTED, Order, PLAIN_PORT, TLS_PORT, UNGRANTED},
};
use crate::{
    rounds::{self, Samples},
    table::{BASELINE, Bound::*, OURS, Table},
    worker::{Job, Worker},
};

const UPLOAD: Work = Work::Transfer(Order { up: 255, down: 0 });
const DOWNLOAD: Work = Work::Transfer(Order { up: 0, down: 255 });

pub fn connect(bench: &Bench) -> Result<()> {
    let mut field = Field::by_address(bench, "connect", "--uses 1000000")?;
    let table = field.race("connect: TCP connect, receipt included", Work::Open, 100)?;
    table.ratio_target(OURS, BASELINE, AtMost(1.10));
    field.check_receipts()
}

pub fn upload(bench: &Bench) -> Result<()> {
    let mut field = Field::by_address(bench, "upload", "--bytes 100GB")?;
    let table = field.race("upload: bulk upload with a byte budget", UPLOAD, 1)?;
    table.ratio_target(OURS, BASELINE, AtLeast(0.95));
    field.check_receipts()
}

pub fn download(bench: &Bench) -> Result<()> {
    let mut field = Field::by_address(bench, "download", "--bytes 100GB")?;
    field.race("download: bulk download with a byte budget", DOWNLOAD, 1)?;
    field.check_receipts()
}

/// The lookup has a measure of its own.
pub fn connect_by_name(bench: &Bench) -> Result<()> {
    let mut field = Field::new(bench, "name-connect", GRANTED.name.into(), PLAIN_PORT, "")?;
    let table =
        field.race("name-connect: TCP connect to a name, receipt included", Work::Open, 100)?;
    table.ratio_target(OURS, BASELINE, AtMost(1.10));
    field.check_receipts()
}

pub fn hello_by_name(bench: &Bench) -> Result<()> {
    let mut field = Field::by_name(bench, "name-hello")?;
    let table = field.race("name-hello: connect, ClientHello and first reply", Work::Open, 40)?;
    table.added_target(SANDLOCK, 5.0);
    table.added_target(SQUID, 20.0);
    table.chart("Connection and TLS hello");
    field.check_receipts()
}

pub fn upload_by_name(bench: &Bench) -> Result<()> {
    let mut field = Field::by_name(bench, "name-upload")?;
    let table = field.race("name-upload: bulk upload by name", UPLOAD, 1)?;
    table.ratio_target(OURS, BASELINE, AtLeast(0.95));
    table.ratio_target(OURS, SQUID, AtLeast(2.0));
    table.chart("Upload");
    field.check_receipts()
}

pub fn download_by_name(bench: &Bench) -> Result<()> {
    let mut field = Field::by_name(bench, "name-download")?;
    let table = field.race("name-download: bulk download by name", DOWNLOAD, 1)?;
    table.ratio_target(OURS, BASELINE, AtLeast(0.95));
    table.ratio_target(OURS, SQUID, AtLeast(2.0));
    table.chart("Download");
    field.check_receipts()
}

pub fn lookup(bench: &Bench) -> Result<()> {
    let mut field = Field::by_name(bench, "name-lookup")?;
    field.contenders.retain(|contender| contender.proxy.is_none());
    let table = field.race("name-lookup: repeated getaddrinfo (A and AAAA)", Work::Lookup, 50)?;
    table.median_target(OURS, 100e-6);
    println!("  Squid's clients look nothing up, and Sandlock's read a hosts file");
    field.contenders.retain(|contender| contender.worker.name != SANDLOCK);
    let table = field.race("name-lookup: one repeated A query", Work::Query, 50)?;
    table.median_target(OURS, 100e-6);
    Ok(())
}

/// The contenders for one destination: no enforcement, pass-agent, and then any peers.
struct Field<'a> {
    bench: &'a Bench,
    session: &'a str,
    host: String,
    port: u16,
    contenders: Vec<Contender>,
    /// The peers' versions, or why they are missing.
    notes: Vec<String>,
}

struct Contender {
    worker: Worker,
    proxy: Option<Squid>,
}

impl<'a> Field<'a> {
    fn by_address(bench: &'a Bench, session: &'a str, bounds: &str) -> Result<Self> {
        Self::new(bench, session, GRANTED.address.to_string(), PLAIN_PORT, bounds)
    }

    fn by_name(bench: &'a Bench, session: &'a str) -> Result<Self> {
        let mut field = Self::new(bench, session, GRANTED.name.into(), TLS_PORT, "")?;
        let (lab, package) = (&bench.lab, bench.args.sandlock.as_deref());
        field.add_peer(SANDLOCK, || {
            let version = peers::sandlock_version(package)?;
            Ok((Contender { worker: peers::sandlock(lab, package)?, proxy: None }, version))
        });
        field.add_peer(SQUID, || {
            let proxy = Some(Squid::start(lab)?);
            let worker = Worker::start(SQUID, &mut Command::new(lab.worker()))?;
            Ok((Contender { worker, proxy }, Squid::version()?))
        });
        Ok(field)
    }

    fn new(
        bench: &'a Bench,
        session: &'a str,
        host: String,
        port: u16,
        bounds: &str,
    ) -> Result<Self> {
        let ours = bench.confined(session, &format!("--net {host}:{port} {bounds}"))?;
        let mut field = Self { bench, session, host, port, contenders: vec![], notes: vec![] };
        let mut free = Contender { worker: bench.unconfined()?, proxy: None };
        // Shows that the host which the others must not reach can be reached.
        let visits = server::ungranted_visits();
        free.run(client::Job::new(Work::Open, 1, UNGRANTED.name, port))?;
        ensure!(server::ungranted_visits() == visits + 1, "the ungranted host does not count");
        field.contenders.push(free);
        field.admit(Contender { worker: ours, proxy: None })?;
        Ok(field)
    }

    fn add_peer(&mut self, name: &str, start: impl FnOnce() -> Result<(Contender, String)>) {
        let outcome = start().and_then(|(peer, version)| self.admit(peer).map(|()| version));
        self.notes.push(match outcome {
            Ok(version) => format!("{name} is version {version}"),
            Err(error) => format!("{name} cannot run here: {error:#}"),
        });
    }

    /// Takes a contender only if it reaches the granted host and no other.
    fn admit(&mut self, mut contender: Contender) -> Result<()> {
        contender.run(client::Job::new(Work::Open, 1, &self.host, self.port))?;
        let (visits, name) = (server::ungranted_visits(), contender.worker.name);
        for host in [UNGRANTED.name.into(), UNGRANTED.address.to_string()] {
            let is_refused =
                contender.run(client::Job::new(Work::Open, 1, &host, self.port)).is_err();
            ensure!(
                is_refused && server::ungranted_visits() == visits,
                "{name} let {host} through"
            );
        }
        self.contenders.push(contender);
        Ok(())
    }

    /// Each turn takes `count` samples.
    fn race(&mut self, title: &str, work: Work, count: usize) -> Result<Table> {
        let job = client::Job::new(work, count, &self.host, self.port);
        let samples = rounds::interleave(self.contenders.len(), |index| {
            self.contenders[index].run(job.clone())
        })?;
        let bytes = if let Work::Transfer(order) = work { Some(order.bytes()) } else { None };
        let names = self.contenders.iter().map(|contender| contender.worker.name);
        let table = Table::print(title, bytes, names.zip(samples));
        self.notes.drain(..).for_each(|note| println!("  {note}"));
        Ok(table)
    }

    fn check_receipts(&self) -> Result<()> {
        let made = self.contenders[1].worker.connections;
        let commits = self.bench.node.commits(self.session)?;
        let logged = commits.iter().filter(|operation| *operation == "connect").count();
        ensure!(logged == made, "{made} connections left {logged} receipts");
        println!("  each of {OURS}'s {made} connections has its receipt");
        Ok(())
    }
}

impl Contender {
    fn run(&mut self, job: client::Job) -> Result<Samples> {
        let proxy = self.proxy.as_ref().map(|_| Squid::ADDRESS);
        self.worker.run(&Job::Net(client::Job { proxy, ..job }))
    }
}
