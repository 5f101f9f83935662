//! Device buffers in calls, on the stand-in driver.

use fanfold::rpc::Method;
use fanfold::{DeviceBuffer, Gpu, HostBuffer};
use fanfold_tests::assert_fails;
use fanfold_tests::driver;
use fanfold_tests::ranks::run;

use crate::service::*;
use crate::stage::{client_of, links};

#[test]
fn device_buffers_land_on_the_receivers_gpu_or_on_its_host() {
    const ON_DEVICE: Method<DeviceBuffer<u32>, DeviceBuffer<u32>> = Method::new("on device");
    driver::load();
    let [near, far] = [0, 1].map(|ordinal| Gpu::open(ordinal).unwrap());
    for link in links() {
        run(async {
            let router = router().gpu(&far).route(ON_DEVICE, async |values, _| {
                assert_eq!(values.gpu().ordinal(), 1);
                Ok(values)
            });
            let client = client_of(link, router).await;
            let with_gpu = client.with_gpu(&near);
            for len in [0, 5, 300_001] {
                let mut values = DeviceBuffer::from_slice(&near, &ramp(1, len)).unwrap();
                let call = with_gpu.call(ON_DEVICE, &values);
                values.copy_from_slice(&ramp(2, len)).unwrap();
                let echo = call.await.unwrap();
                assert_eq!(echo.gpu().ordinal(), 0);
                assert_ramp(&echo.to_vec().unwrap(), 1, len);

                let to_host = Method::<_, HostBuffer<u32>>::new(ON_DEVICE.name());
                assert_ramp(&client.call(to_host, &values).await.unwrap(), 2, len);
                let from_host = Method::<_, HostBuffer<u32>>::new(ON_DEVICE.name());
                assert_ramp(&with_gpu.call(from_host, &ramp(3, len)).await.unwrap(), 3, len);
                let made = with_gpu.call(Method::<_, DeviceBuffer<u32>>::new(MAKE.name()), &len).await;
                assert_ramp(&made.unwrap().to_vec().unwrap(), 0, len);
                assert_fails(client.call(ON_DEVICE, &values).await, "Client::with_gpu");
            }
        });
    }
}
