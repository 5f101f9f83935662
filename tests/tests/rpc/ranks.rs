//! Remote calls between the ranks of a world.

use fanfold::rpc::{Method, Router};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::{run, world, worlds};
use fanfold_tests::rerun::in_processes;
use futures::future::try_join_all;

use crate::service::*;
use crate::stage::until_running;

#[test]
fn every_rank_calls_every_rank_beside_collectives() {
    const WHO: Method<(), (Option<usize>, usize)> = Method::new("who");
    in_processes([1, 3], async |comm| {
        let own = comm.rank();
        tokio::spawn(router().route(WHO, move |(), call| async move { Ok((call.rank(), own)) }).serve(comm));
        let visit = async |rank| {
            assert_eq!(comm.client(rank).call(WHO, &()).await?, (Some(own), rank));
            let tensors = [("w".into(), ramp(own as u32, 200_000))].into();
            let echo = comm.client(rank).call(ECHO, &Batch { name: "".into(), tensors, mask: None }).await;
            echo.map(|echo| assert_ramp(&echo.tensors["w"], own as u32, 200_000))
        };
        let mut ones = vec![1u32; 300_000];
        futures::try_join!(try_join_all((0..comm.world_size()).map(visit)), comm.all_reduce(&mut ones))
            .unwrap();
        assert!(ones == vec![comm.world_size() as u32; 300_000]);
        assert_fails(comm.client(7).call(WHO, &()).await, "rank 7");
        comm.barrier().await.unwrap();
    });
}

#[test]
fn calls_wait_for_a_router_and_one_router_follows_another() {
    for mut comms in worlds([3]) {
        run(async {
            let client = comms[2].client(0);
            let mut early = launch([client.call(ADD, &(1, 2))]);
            let serving = tokio::spawn(router().serve(&comms[0]));
            assert_eq!(early.remove(0).await, Ok(3));
            assert_fails(Router::new().serve(&comms[0]).await, "serving these callers already");

            let mut hanging = launch([client.call(HANG, &ramp(0, 1))]);
            until_running(&client, 1).await;
            serving.abort();
            assert_fails(hanging.remove(0).await, "on rank 0 failed: the server has stopped");

            let serving = tokio::spawn(router().serve(&comms[0]));
            comms.remove(1).close().await.unwrap();
            assert_eq!(client.call(ADD, &(3, 4)).await, Ok(7));
            assert_fails(comms[1].client(1).call(ADD, &(1, 2)).await, "rank 1");
            comms[1].close().await.unwrap();
            assert_eq!(serving.await.unwrap(), Ok(()));
        });
    }
}

#[test]
fn serving_ends_with_the_last_rank_even_if_that_never_had_a_link() {
    let mut comms = world(12, "shm");
    run(async {
        let (serving, last) = (tokio::spawn(router().serve(comms.remove(0))), comms.pop().unwrap());
        try_join_all(comms.iter().map(|comm| comm.close())).await.unwrap();
        assert_eq!(last.client(0).call(ADD, &(1, 2)).await, Ok(3));
        last.close().await.unwrap();
        assert_eq!(serving.await.unwrap(), Ok(()));
    });
}
