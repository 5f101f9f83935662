//! Buffers among the fields of arguments and replies.

use fanfold::HostBuffer;
use fanfold::rpc::Method;
use fanfold_tests::ranks::run;
use rustix::process::Signal;

use crate::service::*;
use crate::stage::{Server, play_role, with_servers};

#[test]
fn buffers_of_every_size_come_back_unchanged() {
    with_servers(async |client, _| {
        let sizes = [0, 1, 1024, 1025, 4097, 16_385, 131_073, 3_000_001];
        let many = vec![1030; 300];
        for (name_len, lens) in [(3, &[][..]), (40_000, &sizes), (16_300, &sizes[..4]), (0, &many)] {
            let tensors = (0..).zip(lens).map(|(first, &len)| (first.to_string(), ramp(first, len)));
            let mask = Some(HostBuffer::from_slice(&[9; 5001]).unwrap()).filter(|_| name_len > 3);
            let batch = Batch { name: "n".repeat(name_len), tensors: tensors.collect(), mask };
            let echo = client.call(ECHO, &batch).await.unwrap();
            assert!(echo.name == batch.name && echo.mask.as_deref() == batch.mask.as_deref());
            assert_eq!(echo.tensors.len(), lens.len());
            (0..)
                .zip(lens)
                .for_each(|(first, &len)| assert_ramp(&echo.tensors[&first.to_string()], first, len));
        }
    });
}

#[test]
fn neither_end_sees_the_other_write() {
    with_servers(async |client, _| {
        let mut values = HostBuffer::from_slice(&[5; 20_000]).unwrap();
        let call = client.call(BUMP, &values);
        values[0] = 100;
        assert!(*call.await.unwrap() == [6; 20_000]);
        assert!(values[0] == 100 && values[1..] == [5; 19_999]);

        client.call(SWAP, &values).await.unwrap();
        values.fill(0);
        let kept = client.call(SWAP, &values).await.unwrap().unwrap();
        assert!(kept[0] == 100 && kept[1..] == [5; 19_999]);
    });
}

#[test]
fn a_buffer_outlives_the_process_that_sent_it() {
    with_servers(async |client, server| {
        drop(server.client_process("donor"));
        let kept = client.call(SWAP, &ramp(0, 1)).await.unwrap().unwrap();
        server.process.signal(Signal::KILL);
        while client.call(ADD, &(1, 2)).await.is_ok() {}
        assert_ramp(&kept, 7, 500_000);
    });
}

#[test]
fn on_one_host_a_buffer_is_not_copied() {
    play_role();
    let server = Server::start("shm", "thread", "127.0.0.1:0");
    run(async {
        let (client, mut values) = (server.connect().await.client(), ramp(0, LIMIT_BYTES / 5));
        client.call(SWAP, &ramp(0, 5000)).await.unwrap();
        let before = server.peak_resident_mib();
        client.call(SWAP, &values).await.unwrap();
        assert!(server.peak_resident_mib() < before + 4);

        // Once the server has let go, the buffer is written in place.
        drop(client.call(SWAP, &ramp(0, 1)).await.unwrap());
        let address = values.as_ptr();
        client.call(Method::<_, ()>::new("missing"), &values).await.unwrap_err();
        assert_eq!(values.as_mut_ptr().cast_const(), address);
    });
}

#[test]
fn a_buffer_is_also_an_ordinary_serde_value() {
    let batch = Batch { name: "x".into(), tensors: [("w".into(), ramp(3, 2000))].into(), mask: None };
    let parsed: Batch = serde_json::from_str(&serde_json::to_string(&batch).unwrap()).unwrap();
    assert_ramp(&parsed.tensors["w"], 3, 2000);
    let parsed: HostBuffer<u32> =
        postcard::from_bytes(&postcard::to_stdvec(&ramp(4, 2000)).unwrap()).unwrap();
    assert_ramp(&parsed, 4, 2000);
}
