//! A listener and a client in one process, over loopback.

use std::io::{Cursor, ErrorKind};
use std::net::UdpSocket;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pacer_hosted::Attachment;
use pacer_user::{Client, Config, Key, Listener, Name, ShaperConfig, Stream, TunnelState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const KEYS: [Key; 2] = [Key([1; 32]), Key([2; 32])];
const CLASSES: &str = r#"
shaper = { spin = false, realtime = false }
class.default = { delay = "500ms", spacing = "200us", cells = 10, indicator_at = "400ms" }
class.private = { delay = "500ms", spacing = "200us", cells = 20 }
class.large = { delay = "500ms", spacing = "200us", cells = 20, nameable = true }
class.steady = { steady = true, spacing = "200us" }
"#;

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

async fn pair(class: &str) -> (Listener, Client) {
    let config = Config::parse(CLASSES, "classes").unwrap();
    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), &config, &KEYS).await.unwrap();
    let client = Client::dial(listener.local_addr(), KEYS[1], name(class), &ShaperConfig::client()).unwrap();
    (listener, client)
}

/// Both ends of a new flow.
async fn flow(listener: &Listener, client: &Client) -> (Stream, Stream) {
    let mut near = client.connect().unwrap();
    near.write_u8(7).await.unwrap();
    let (mut far, tunnel) = listener.accept().await.unwrap();
    assert_eq!((far.read_u8().await.unwrap(), tunnel.key), (7, 1));
    (near, far)
}

async fn ending(mut stream: &Stream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.map(|_| bytes).map_err(|error| error.kind())
}

/// The bytes that a splice moved, if there was one. Its other side must never wait or fail.
fn spliced(splice: impl FnOnce(&mut Context<'_>) -> Option<Poll<std::io::Result<usize>>>) -> Option<usize> {
    let Poll::Ready(outcome) = splice(&mut Context::from_waker(Waker::noop()))? else { panic!("it waits") };
    Some(outcome.unwrap())
}

/// Runs a test, and fails it if it hangs.
fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await }).unwrap();
}

#[test]
fn bytes_written_before_everything_is_dropped_still_arrive() {
    run(async {
        let (listener, client) = pair("steady").await;
        let (mut near, far) = flow(&listener, &client).await;
        let bytes: Vec<u8> = (0u32..50_000).flat_map(u32::to_le_bytes).collect();
        let send = async {
            near.write_all(&bytes).await.unwrap();
            drop((near, client, listener));
        };
        let ((), received) = tokio::join!(send, ending(&far));
        assert!(received.unwrap() == bytes);
    });
}

#[test]
fn splices_move_what_the_other_side_does_and_leave_the_rest_to_reads_and_writes() {
    run(async {
        let (listener, client) = pair("steady").await;
        let (near, mut far) = flow(&listener, &client).await;
        let bytes: Vec<u8> = (0u32..75_000).flat_map(u32::to_le_bytes).collect();
        let (first, mut rest) = bytes.split_at(150_000);
        let splice_from = |far: &Stream, source: &mut &[u8], limit| {
            spliced(|cx| far.poll_splice_from(cx, Pin::new(source), limit))
        };
        assert_eq!(splice_from(&far, &mut rest, 1000), None, "it has no buffer yet");
        far.write_all(first).await.unwrap();
        assert_eq!(splice_from(&far, &mut rest, 1000), Some(1000));
        assert_eq!(splice_from(&far, &mut rest, usize::MAX), Some((1 << 18) - 151_000));
        assert_eq!(splice_from(&far, &mut rest, usize::MAX), None, "its buffer is full");
        far.write_all(rest).await.unwrap();
        far.shutdown().await.unwrap();
        far.delivered().await.unwrap();
        assert_eq!(splice_from(&far, &mut rest, 1000), None, "it has been shut down");

        let mut sink = Cursor::new(vec![0; 200_000].into_boxed_slice());
        let moved = [1000, usize::MAX, usize::MAX]
            .map(|limit| spliced(|cx| near.poll_splice_to(cx, Pin::new(&mut sink), limit)));
        assert_eq!(moved, [Some(1000), Some(199_000), Some(0)]);
        assert!([&sink.get_ref()[..], &ending(&near).await.unwrap()].concat() == bytes);
        assert_eq!(spliced(|cx| near.poll_splice_to(cx, Pin::new(&mut sink), 1000)), None);
    });
}

#[test]
fn errors_are_a_socket_s() {
    run(async {
        let (listener, client) = pair("steady").await;
        let (mut near, far) = flow(&listener, &client).await;
        near.shutdown().await.unwrap();
        near.delivered().await.unwrap();
        assert_eq!(near.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        far.abort();
        assert_eq!(near.failed().await.kind(), ErrorKind::ConnectionReset);
        assert_eq!(ending(&near).await, Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_panic_does_not_pass_for_a_clean_end() {
    run(async {
        let (listener, client) = pair("steady").await;
        let (near, mut far) = flow(&listener, &client).await;
        let handler = tokio::spawn(async move {
            far.write_all(b"half").await.unwrap();
            panic!("the handler fails");
        });
        assert!(handler.await.unwrap_err().is_panic());
        assert_eq!(ending(&near).await, Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_dropped_listener_resets_new_flows_and_keeps_old_ones() {
    run(async {
        let (listener, client) = pair("steady").await;
        let (mut near, mut far) = flow(&listener, &client).await;
        drop(listener);
        assert_eq!(ending(&client.connect().unwrap()).await, Err(ErrorKind::ConnectionReset));
        far.write_u8(9).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap(), 9);
    });
}

#[test]
fn an_unknown_class_refuses_the_flow() {
    run(async {
        let (_listener, client) = pair("nope").await;
        assert_eq!(ending(&client.connect().unwrap()).await, Err(ErrorKind::ConnectionRefused));
        assert!(matches!(client.tunnel(), TunnelState::Failed(_)));
    });
}

#[test]
fn a_client_moves_between_address_families() {
    run(async {
        let (first, client) = pair("steady").await;
        flow(&first, &client).await;
        let config = Config::parse(CLASSES, "classes").unwrap();
        let second = Listener::bind("[::1]:0".parse().unwrap(), &config, &KEYS).await.unwrap();
        client.redirect(second.local_addr()).unwrap();
        flow(&second, &client).await;
        assert!(matches!(client.tunnel(), TunnelState::Up(tunnel) if tunnel.peer == second.local_addr()));
    });
}

#[test]
fn a_refused_indicator_leaves_the_flow_working() {
    run(async {
        let (listener, client) = pair("default").await;
        let (mut near, mut far) = flow(&listener, &client).await;
        for class in ["nope", "private"] {
            assert_eq!(far.indicate(name(class)).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        far.write_u8(9).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap(), 9);
        assert_eq!(far.indicate(name("large")).unwrap_err().kind(), ErrorKind::TimedOut);
        drop(far);
        assert_eq!(ending(&near).await, Ok(Vec::new()));
    });
}

#[test]
fn a_tunnel_that_outlives_its_listener_is_known_by_its_own_key() {
    run(async {
        let config = Config::parse(CLASSES, "classes").unwrap();
        let (_shaper, first) = config.shaper.start(UdpSocket::bind("127.0.0.1:0").unwrap()).unwrap();
        let (region, address) = (first.region.try_clone().unwrap(), first.address);
        let second = Attachment { region, wake: None, doorbell: None, address };
        let listener = Listener::attach(first, &config.classes, &[KEYS[1], KEYS[0]]).await.unwrap();
        let client = Client::dial(address, KEYS[1], name("steady"), &ShaperConfig::client()).unwrap();
        let TunnelState::Up(tunnel) = client.next_change().await.unwrap() else { panic!("no tunnel") };
        let near = client.connect().unwrap();
        let (far, info) = listener.accept().await.unwrap();
        assert_eq!(info.key, 0);
        far.abort();
        near.failed().await;
        drop((near, listener));
        // The first listener's task must have let go of the region.
        tokio::time::sleep(Duration::from_millis(200)).await;

        let listener = Listener::attach(second, &config.classes, &KEYS).await.unwrap();
        // A flow that is opened before the client has heard of the new guest is reset.
        let info = loop {
            let near = client.connect().unwrap();
            tokio::select! {
                accepted = listener.accept() => break accepted.unwrap().1,
                _ = near.failed() => {}
            }
        };
        assert_eq!((info.key, client.tunnel()), (1, TunnelState::Up(tunnel)));
    });
}
