"""Grids, rasters and GeoPandas points give the results of plain arrays, in their own form."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rioxarray
import xarray as xr

import jaxgp as jg
from jaxgp import diagnostics, kernels, likelihoods, means
from tests.support import assert_close, field, gp

X, Y = field(40)
EAST, NORTH = np.linspace(0, 1, 7), np.linspace(1, 0, 5)
CELLS = np.stack(np.meshgrid(EAST, NORTH), axis=-1).reshape(-1, 2)
CRS = "EPSG:28992"


def held(*data, likelihood=None, **options):
    model = gp(kernels.Matern(1.0, [0.3, 0.6]), mean=means.Constant())
    model = model.replace(likelihood=likelihood or model.likelihood)
    return jg.fit(*data, model=model, fixed=["kernel", "likelihood"], **options)


def raster(values):
    return xr.DataArray(np.reshape(values, (5, 7)), {"y": NORTH, "x": EAST}).rio.write_crs(CRS)


def points(X, **columns):
    return geopandas.GeoDataFrame(columns, geometry=geopandas.points_from_xy(*X.T), crs=CRS)


def test_a_grid_goes_by_name_or_in_order_with_a_mask():
    fit, mask = held(pd.DataFrame(X, columns=["east", "north"]), Y), CELLS[:, 0] < 0.6
    expected = np.where(mask, fit.predict(CELLS).observed.cdf(0.2), np.nan).reshape(5, 7)
    named = fit.predict(jg.Grid(north=NORTH, east=pd.Index(EAST)), mask=mask.reshape(5, 7))
    np.testing.assert_allclose(named.observed.cdf(0.2), expected)
    plain = fit.predict(jg.Grid(EAST, NORTH), mask=mask.reshape(5, 7).T)
    np.testing.assert_allclose(plain.observed.cdf(0.2), expected.T)
    assert fit.sample(0, jg.Grid(EAST, NORTH), 3).shape == (3, 7, 5)
    with pytest.raises(ValueError, match=r"shape \(7, 5\), but mask has shape \(5, 7\)"):
        fit.predict(jg.Grid(EAST, NORTH), mask=mask.reshape(5, 7))
    with pytest.raises(ValueError, match=r"needs \['north'\]"):
        fit.predict(jg.Grid(east=EAST, up=NORTH))


@pytest.mark.parametrize("saved", ["as it is", "turned", "geotiff", "unmasked geotiff"])
def test_a_raster_with_gaps_is_filled_however_it_was_saved(saved, tmp_path):
    values = np.where(np.arange(35) % 4, Y[:35], np.nan)
    gappy = raster(values).T if saved == "turned" else raster(values)
    if "geotiff" in saved:
        gappy.fillna(-9999).rio.write_nodata(-9999).rio.to_raster(tmp_path / "in.tif")
        with rioxarray.open_rasterio(tmp_path / "in.tif", masked=saved == "geotiff") as opened:
            gappy = opened.load()
    filled = held(gappy).predict(gappy).mean
    assert filled.dims == gappy.dims
    assert_close(
        filled.squeeze().transpose("y", "x").values.ravel(), held(CELLS, values).predict(CELLS).mean
    )


@pytest.mark.filterwarnings("ignore:Dataset.to_array")  # inside rioxarray
def test_points_fit_a_raster_of_covariates_which_is_written_with_its_crs(tmp_path):
    sites = points(X, wet=X[:, 0] ** 2, soil=pd.Categorical([1, 2] * 20))
    fit = held(sites.geometry, Y, covariates=sites[["wet", "soil"]])
    wet, soil = np.r_[np.nan, CELLS[1:, 0] ** 2], 1.0 + (CELLS[:, 1] > 0.5)
    grid = xr.Dataset({"wet": raster(wet), "soil": raster(soil).T, "other": ("time", [np.nan])})
    expected = held(X, Y, covariates=np.c_[X[:, 0] ** 2, [0, 1] * 20]).predict(
        CELLS[1:], covariates=np.c_[wet, soil - 1][1:]
    )
    layers = fit.predict(grid).layers()
    layers.rio.to_raster(tmp_path / "out.tif")
    layers.to_netcdf(tmp_path / "out.nc", engine="scipy")
    with (
        rioxarray.open_rasterio(tmp_path / "out.tif") as bands,
        xr.open_dataset(tmp_path / "out.nc") as file,
    ):
        assert bands.rio.crs == CRS
        np.testing.assert_allclose(bands[1].values.ravel(), np.r_[np.nan, expected.std])
        assert_close(fit.predict(file, covariates=grid[["soil", "wet"]]).rows.mean, expected.mean)
        assert fit.predict(file, covariates=grid[["soil", "wet"]]).mean.rio.crs == CRS

    totals = fit.total(grid, 2.0, regions=grid.soil, draws=2)
    assert_close(totals.mean, [2 * expected.mean[soil[1:] == k].sum() for k in (1, 2)])
    assert fit.sample(0, grid, 3).dims == ("draw", "y", "x")
    truth = raster(np.ones(35)).T
    assert diagnostics.scores(fit.predict(grid), truth) == pytest.approx(
        diagnostics.scores(expected, np.ones(34))
    )
    with pytest.raises(ValueError, match="not on the same grid"):
        fit.predict(grid, mask=(truth > 0).assign_coords(x=EAST + 0.5))
    with pytest.raises(ValueError, match=r"Amersfoort.*WGS 84"):
        fit.predict(grid.rio.write_crs("EPSG:4326"))


def test_points_come_back_with_their_index_and_a_saved_fit_knows_their_crs(tmp_path):
    sites = points(X, y=Y).set_index(np.arange(40)[::-1])  # its column y is no coordinate
    held(sites.geometry, sites.y).save(tmp_path / "fit.npz")
    fit = jg.load(tmp_path / "fit.npz")
    layers = fit.predict(sites, mask=sites.y > 0).layers()
    assert layers.crs == CRS
    assert layers.index.equals(sites.index)
    np.testing.assert_allclose(layers["mean"], np.where(Y > 0, held(X, Y).predict(X).mean, np.nan))
    assert_close(fit.update(sites[:2], sites.y[:2]).data.X[-2:], X[:2])
    with pytest.raises(ValueError, match="Convert them first"):
        fit.predict(sites.to_crs(4326))
    with pytest.raises(TypeError, match="has a Polygon"):
        fit.predict(sites.buffer(1))


def test_an_xarray_array_of_coordinates_is_still_an_array():
    fit = held(xr.DataArray(X), xr.DataArray(Y))
    assert_close(fit.predict(xr.DataArray(CELLS)).mean, held(X, Y).predict(CELLS).mean)


@pytest.mark.slow
def test_classes_add_an_axis_and_time_comes_last():
    labels = np.array(["low", "mid", "top"])[np.digitize(Y, [-0.5, 0.5])]
    fit = held(points(X).geometry, labels, likelihood=likelihoods.Categorical())
    chances = fit.predict(raster(np.zeros(35))).response.mean
    assert_close(
        chances.sel({"class": "top"}).values.ravel(), fit.predict(CELLS).response.mean[:, 2]
    )
    assert fit.sample(0, raster(np.zeros(35)), 2).dims == ("draw", "class", "y", "x")
    days = pd.date_range("2024-01-01", periods=2)
    cube = xr.concat([raster(Y[:35]), raster(Y[5:])], pd.Index(days, name="time"))
    fit = jg.fit(cube)
    assert fit.data.input_names == ("x", "y", "time")
    assert_close(fit.predict(cube).mean.values.ravel(), fit.at_sites().mean, 1e-6)
