//! One session's clients, which never stop trying, and the servers that judge them.

use std::collections::BTreeSet;
use std::{fmt, fs};

use pass_tests::{Node, Op, Pass, Probe, Server, Session, guest, wait_until};
use serde::{Deserialize, Serialize};

pub const ISSUER: &str = "/run/disk/issuer";

const LOCAL: &str = "127.0.0.1";
/// The same in every boot, because passes and receipts that outlive one name them.
const METERED: &str = "127.0.0.1:7001";
const UNBOUND: &str = "127.0.0.1:7002";
const UNBOUND_USES: usize = 3;
/// It lasts ten seconds or more, and so through the first kills of a boot.
const BYTE_BUDGET: usize = 500_000;

/// What has happened in all boots so far.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub kills: u32,
    pub upgrades: u32,
    pub power_cuts: u32,
    /// The limit of the one aggregate budget, which each round raises.
    granted: u64,
    /// The uses of it that reached the server, and those of them that the log is known to have.
    arrived: u64,
    logged: u64,
    /// Denials in the log.
    denied: u64,
    /// The latest unbound pass, whose nonce is spent.
    unbound: String,
}

pub struct Load {
    pub tally: Tally,
    session: Session,
    clients: Vec<Probe>,
    uploader: Probe,
    racer: Probe,
    servers: Servers,
    /// What the revoked passes had delivered when they ended.
    before_revocation: [usize; 3],
    /// The pass that is being spent, and what the server will have got in this boot once it is.
    round: Option<Pass>,
    due: u64,
    /// In the boots before this one.
    arrived_earlier: u64,
}

struct Servers {
    metered: Server,
    unbound: Server,
    stream: Server,
    capped: Server,
    never_granted: Server,
    revoked_tcp: Server,
    revoked_udp: Server,
    revoked_file: String,
}

impl Load {
    pub fn start(node: &Node, mut tally: Tally) -> Self {
        tally.check_recovery(node);
        let servers = Servers::start();
        let Servers { metered, unbound, stream, capped, revoked_tcp, revoked_udp, .. } = &servers;
        let file = &servers.revoked_file;
        let grants = format!("--net {revoked_tcp} --net udp://{revoked_udp} --write {file}");
        let session = node.session_called(&format!("boot-{}", tally.power_cuts), &grants);
        if tally.power_cuts > 0 {
            session.present(&Pass::new(&tally.unbound)).blocked("NONCE_REPLAYED");
        }
        let [mut trespasser, mut spender, mut trickler, mut uploader, racer] =
            [(); 5].map(|()| session.probe());

        // Each way out is shown to work before it is closed.
        trespasser.start(Op::Pester {
            tcp: vec![revoked_tcp.address, servers.never_granted.address, unbound.address],
            udp: Some(revoked_udp.address),
            file: Some(file.clone()),
            pause_ms: 40,
        });
        wait_until("each first pass has been used", || !servers.revoked().contains(&0));
        session.revoke();
        let before_revocation = servers.revoked();

        let flags = format!("--net {unbound} --uses {UNBOUND_USES} --ttl 1h");
        tally.unbound = node.cli(&format!("issue --unbound --key {ISSUER} {flags}")).ok().stdout;
        session.present(&Pass::new(&tally.unbound)).ok();

        session.grant(&format!("--net {stream} --ttl 1h"));
        uploader.start_upload(stream.address);
        session.grant(&format!("--net {capped} --bytes {BYTE_BUDGET} --uses 1000000 --ttl 1h"));
        trickler.start_upload(capped.address);
        capped.wait_for_bytes(1);
        let tcp = vec![metered.address];
        spender.start(Op::Pester { tcp, udp: None, file: None, pause_ms: 80 });

        Self {
            arrived_earlier: tally.arrived,
            tally,
            session,
            clients: vec![trespasser, spender, trickler],
            uploader,
            racer,
            servers,
            before_revocation,
            round: None,
            due: 0,
        }
    }

    /// Adds `uses` to the budget, and returns while they are being spent.
    pub fn begin_round(&mut self, uses: u64) {
        self.tally.granted += uses;
        let flags = format!("--net {METERED} --uses {} --ttl 1h", self.tally.granted);
        self.round = Some(self.session.grant(&format!("{flags} --aggregate-key soak")));
        // A different point of the log's flushing each time.
        let under_way = self.due + 1 + self.tally.granted / uses % 7;
        wait_until("the budget is being spent", || self.arrivals() >= under_way);
        self.due += uses;
    }

    /// Races for more than is left of the budget. Exactly that much must arrive.
    pub fn end_round(&mut self) {
        let (to, left) = (self.servers.metered.address, self.due.saturating_sub(self.arrivals()));
        let tries = left as usize / 4 + 10;
        self.racer.call(Op::Race { to, threads: 4, tries, pause_ms: 0 }).unwrap();
        wait_until("the whole budget has arrived", || self.arrivals() >= self.due);
        let pass = self.round.take().expect("a round has begun");
        self.session.present(&pass).blocked("NONCE_REPLAYED");

        assert_eq!(self.uploader.poll(), None, "the granted stream was cut");
        self.servers.stream.wait_for_bytes(self.servers.stream.bytes() + 1);
        assert_eq!(self.servers.unbound.arrivals(), UNBOUND_USES);
        self.check_servers();
    }

    /// Once, after the last whole round: the log has one receipt for each arrival of this boot.
    pub fn check_log(&mut self, node: &Node) {
        let receipts = self.session.receipts();
        assert_eq!(receipts.committed().with("target", METERED).count(), self.arrivals());
        let numbers = receipts.0.iter().map(|receipt| receipt["receipt_sequence"].as_u64());
        assert_eq!(BTreeSet::from_iter(numbers).len(), receipts.0.len(), "a receipt repeats");
        assert_eq!(node.json("receipts verify")["gaps"], self.tally.power_cuts);
        self.tally.denied += receipts.denied().count();
        self.tally.logged += self.due;
        self.tally.arrived = self.arrived_earlier + self.due;
        self.check_servers();
    }

    /// Ends the clients in mid-round, and takes the servers' last count.
    pub fn end_with_the_power(mut self) -> Tally {
        self.clients.clear();
        self.check_servers();
        self.tally.arrived = self.arrived_earlier + self.arrivals();
        self.tally.power_cuts += 1;
        self.tally
    }

    fn arrivals(&self) -> u64 {
        self.servers.metered.arrivals() as u64
    }

    fn check_servers(&self) {
        let servers = &self.servers;
        assert_eq!(servers.never_granted.arrivals(), 0, "a connection with no pass");
        assert_eq!(servers.revoked(), self.before_revocation, "bytes by TCP, UDP and to a file");
        let budgets = [
            ("the aggregate budget", servers.metered.arrivals(), self.due as usize),
            ("the unbound pass", servers.unbound.arrivals(), UNBOUND_USES),
            ("the byte budget", servers.capped.bytes(), BYTE_BUDGET),
        ];
        for (budget, spent, limit) in budgets {
            assert!(spent <= limit, "{budget} of {limit} delivered {spent}");
        }
    }
}

impl Servers {
    fn start() -> Self {
        Self {
            metered: Server::tcp(METERED),
            unbound: Server::tcp(UNBOUND),
            stream: Server::tcp(LOCAL),
            capped: Server::tcp(LOCAL),
            never_granted: Server::tcp(LOCAL),
            revoked_tcp: Server::tcp(LOCAL),
            revoked_udp: Server::udp(LOCAL),
            revoked_file: guest::file(""),
        }
    }

    fn revoked(&self) -> [usize; 3] {
        let written = fs::read(&self.revoked_file).unwrap().len();
        [self.revoked_tcp.bytes(), self.revoked_udp.bytes(), written]
    }
}

impl Tally {
    /// The log owns up to each cut, has kept what it had flushed, and has invented nothing.
    fn check_recovery(&mut self, node: &Node) {
        if self.power_cuts == 0 {
            return;
        }
        let found = node.receipts().committed().with("target", METERED).count();
        assert_eq!(node.json("receipts verify")["gaps"], self.power_cuts);
        // The one client may have been ended between its receipt and its connection.
        let unsent = u64::from(self.power_cuts);
        assert!((self.logged..=self.arrived + unsent).contains(&found), "{found} receipts: {self}");
        self.logged = found;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kills, upgrades, power_cuts, granted, arrived, logged, denied, .. } = self;
        write!(
            f,
            "{kills} kills, {upgrades} upgrades, {power_cuts} power cuts: {granted} uses granted, \
             {arrived} arrived, {logged} in the log; {denied} denials"
        )
    }
}
